"""Compiles a function with AOTInductor on its first call, and caches the package on disk for later processes.

This is the only module that uses the private `torch._inductor` and `torch._C._aoti` APIs.
"""

import logging
import os
import shutil
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.ops.cpu.int8_gemm import has_vnni
from octavo.ops.registry import InlineOperators
from octavo.utils.hashing import hash_file, hash_value

logger = logging.getLogger(__name__)

DynamicDims = Mapping[int, int]  # an argument's dynamic dimensions, each with a typical size for Inductor to tune for
Overrides = Mapping[Any, Callable[..., Any]]  # operator or torch function -> its replacement during tracing

PACKAGE_DIRECTORY = Path(__file__).parents[2]
MAX_ERROR_LENGTH = 300  # compiler errors run to thousands of characters

_COMPILE_LOCK = threading.Lock()  # `torch.export` and Inductor keep process-wide state


class CompilationError(Exception):
    """A function could not be compiled or loaded. The uncompiled graph still works."""


class _InputSpec(NamedTuple):
    example_shape: list[int]
    dtype: torch.dtype
    dynamic_dims: list[int]


class CompiledFunction:
    """A function from tensors to tensors. Calls may differ from the first one only in their dynamic dimensions."""

    def __init__(
        self, function: Callable[..., Any], *, name: str, dynamic_dims: Sequence[DynamicDims], overrides: Overrides
    ) -> None:
        """`name` identifies `function` and `overrides` in the cache key. `dynamic_dims` has one entry per argument."""
        self._module = _InlinedModule(function, overrides)
        self._name = name
        self._dynamic_dims = dynamic_dims
        self._run: Callable[[list[Tensor]], list[Tensor]] | None = None

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        if self._run is None:
            self._run = self._load(arguments)
        return self._run([argument.contiguous() for argument in arguments])

    def get_cache_path(self, arguments: Sequence[Tensor]) -> Path:
        """Return the path of the package, whose name is a hash of everything that the generated code depends on."""
        cache_key = {
            "name": self._name,
            "inputs": self._get_input_specs(arguments),
            "sources": [hash_file(path) for path in list_source_files()],
            "torch": torch.__version__,
            "cpu": dict(torch.cpu.get_capabilities()),
            "num_threads": torch.get_num_threads(),
            "has_vnni": has_vnni(),
        }
        return get_cache_directory() / f"{hash_value(cache_key)}.pt2"

    def _get_input_specs(self, arguments: Sequence[Tensor]) -> list[_InputSpec]:
        input_specs = []
        for argument, typical_sizes in zip(arguments, self._dynamic_dims, strict=True):
            example_shape = [typical_sizes.get(dim, size) for dim, size in enumerate(argument.shape)]
            input_specs.append(_InputSpec(example_shape, argument.dtype, list(typical_sizes)))
        return input_specs

    def _load(self, arguments: Sequence[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
        path = self.get_cache_path(arguments)
        try:
            with _COMPILE_LOCK:
                if not _is_valid_package(path):
                    _compile_package(self._module, self._get_input_specs(arguments), path)
            return _load_package(path)
        except Exception as error:  # torch, the compiler and the file system raise unrelated exception types
            raise CompilationError(f"cannot compile or load {path}: {str(error)[:MAX_ERROR_LENGTH]}") from error


class _InlinedModule(nn.Module):
    def __init__(self, function: Callable[..., Any], overrides: Overrides) -> None:
        super().__init__()
        self._function = function
        self._overrides = overrides

    def forward(self, arguments: list[Tensor]) -> Any:
        with InlineOperators(self._overrides):
            return self._function(*arguments)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo"


def list_source_files() -> list[Path]:
    """List the source files whose code can be traced: this package, and the operators without their GPU kernels."""
    gpu_kernel_directory = PACKAGE_DIRECTORY / "ops" / "triton"
    paths = [*PACKAGE_DIRECTORY.glob("ops/**/*.py"), *PACKAGE_DIRECTORY.glob("quant/inductor/**/*.py")]
    return sorted(path for path in paths if not path.is_relative_to(gpu_kernel_directory))


def _is_valid_package(path: Path) -> bool:
    """Return whether `path` is a complete ZIP archive with matching CRCs. Loading a corrupt library could crash."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # besides BadZipFile and OSError, a corrupt header can raise almost any type
        return False


def _load_package(path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    # The public `aoti_load_package` imports Inductor, which takes seconds. The binding takes no keyword arguments.
    model_name = "model"
    run_single_threaded = False
    num_runners = 1
    device_index = -1
    loader = torch._C._aoti.AOTIModelPackageLoader(
        str(path), model_name, run_single_threaded, num_runners, device_index
    )
    return loader.run


@torch.inference_mode(False)
@torch.no_grad()
def _compile_package(module: nn.Module, input_specs: list[_InputSpec], path: Path) -> None:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise FileNotFoundError(f"the C++ compiler {compiler} was not found; install g++, or set CXX")

    from torch._inductor import aoti_compile_and_package

    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    logger.info("compiling a CPU kernel into the cache %s; pass --no-compile to skip this", path.parent)
    examples = [torch.zeros(spec.example_shape, dtype=spec.dtype) for spec in input_specs]
    dynamic_shapes = [dict.fromkeys(spec.dynamic_dims, torch.export.Dim.DYNAMIC) for spec in input_specs]
    module(examples)  # runs the cached CPU probes, such as `uses_avx2_gemm`, which cannot run on FakeTensors
    # The temporary directory is unique, because other processes may be compiling the same package.
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        program = torch.export.export(module, (examples,), dynamic_shapes=(dynamic_shapes,))
        aoti_compile_and_package(program, package_path=str(temporary_path), inductor_configs=_get_inductor_configs())
        temporary_path.replace(path)


def _get_inductor_configs() -> dict[str, Any]:
    from torch._inductor import config

    if has_vnni() or not hasattr(config.cpp, "march"):  # older torch releases lack the option
        return {}
    # Tuning for an AVX2 CPU makes GCC load each integer vector through the stack, in two halves.
    return {"cpp.march": "native -mtune=skylake-avx512"}
