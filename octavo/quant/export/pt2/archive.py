"""Writing and reading one `.pt2` file."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from octavo import ops
from octavo.errors import InputError
from octavo.quant.export.pt2.alignment import align_linear_weights
from octavo.quant.export.pt2.archive_validation import validate_archive
from octavo.utils.output_file import replace_atomically, write_text


def save_program(program: ExportedProgram, path: Path) -> None:
    """Write `program` to `path` without pickles, source text or local paths, and its listing to a `.txt` file."""
    program.example_inputs = None  # they would be pickled
    program._guards_code = []  # Python source, which only asserts that dynamic sizes are not 1
    program.graph_module.meta.clear()
    del program.module_call_graph[1:]
    for node in program.graph.nodes:
        node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}  # stack traces hold local paths

    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        _write_archive(program, file)
    write_text(path.with_suffix(".txt"), program.graph_module.print_readable(print_output=False))


def load_program(path: Path, device: torch.device) -> fx.GraphModule:
    """Validate and load the program at `path`, as a module on `device`."""
    try:
        validate_archive(path)
        program = torch.export.load(path)
    except InputError:
        raise
    except Exception as error:  # zipfile, json and torch have no common exception type
        raise InputError(f"cannot read {path}: {error}") from error
    if device.type != "cpu":
        program = move_to_device_pass(program, device)
    return create_runnable_module(program)


def create_runnable_module(program: ExportedProgram) -> fx.GraphModule:
    """Return `program` as a module that is exact on every device. Its nodes keep their names."""
    module: Any = program.module(check_guards=False)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._int_mm.default):
        node.target = _compute_int_mm
    module.recompile()
    align_linear_weights(module)
    return module


def _compute_int_mm(x_q: Tensor, transposed_weight: Tensor) -> Tensor:
    """Replace `torch._int_mm`, which is wrong on some CPUs and rejects small row counts on a GPU."""
    return ops.matmul(x_q, transposed_weight.T)


def _write_archive(program: ExportedProgram, file: BinaryIO) -> None:
    """Call `torch.export.save` such that no exception reaches torch's zip writer, which would abort the process."""
    guarded_file = _DeferredErrorFile(file)
    # Signal handlers, which raise KeyboardInterrupt for example, run only on the main thread.
    with ThreadPoolExecutor(max_workers=1) as executor:
        executor.submit(torch.export.save, program, cast(BinaryIO, guarded_file)).result()
    if guarded_file.error is not None:
        raise guarded_file.error


class _DeferredErrorFile(io.RawIOBase):
    """A file that stores its first `OSError` in `error`, and ignores every later operation."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._try_operation(lambda: self._file.write(data))
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._try_operation(lambda: self._file.seek(offset, whence))

    def _try_operation(self, operation: Callable[[], int]) -> int:
        if self.error is None:
            try:
                return operation()
            except OSError as error:
                self.error = error
        return 0
