"""The `dump` command: record every operator's output for one prompt, and compare it with another implementation's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, fx

from octavo import defaults
from octavo.errors import InputError, require_positive
from octavo.generators.prompt_logits import CHUNK_TOKENS, run_teacher_forced
from octavo.ops.step import CacheShape, Sample, iter_batches
from octavo.quant.export.pt2.archive import create_runnable_module, load_program
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.program import (
    DYNAMIC_SHAPE_QLEVEL,
    Program,
    create_runner,
    export_program,
    is_program,
    list_program_names,
)
from octavo.quant.export.pt2.recording import NodeOutput, RecordingInterpreter
from octavo.quant.export.pt2.verification import compute_relative_error
from octavo.quant.graph.analysis import get_node_label
from octavo.quant.graph.tracing import trace
from octavo.quant.simulation.interpreter import run_graph_module
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.runtime.model_info import ModelInfo
from octavo.utils.output_file import validate_output_file
from octavo.utils.safetensors_io import read_tensors, write_tensors
from octavo.utils.text_io import PathLike
from octavo.workflow.predict import create_task

MAX_PROMPT_TOKENS = CHUNK_TOKENS  # a longer prompt would run the graph more than once
KV_CACHE_NDIM = 5
MIN_PROGRAM_ROWS = 2  # with one row, some views are not traced and later nodes get other names


class TensorDifference(TypedDict):
    node: str
    error: float
    differing_values: int
    values: int


class DumpResult(ModelInfo):
    tensors: int
    written: str | None
    # Only with `against`:
    compared: NotRequired[int]
    valid: NotRequired[bool]
    first_difference: NotRequired[TensorDifference | None]


def dump(
    artifact: Any,
    prompt: str | Sequence[int],
    *,
    question: str | None = None,
    pair: str | None = None,
    out: PathLike | None = None,
    against: PathLike | None = None,
    tolerance: float = defaults.DUMP_TOLERANCE,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> DumpResult:
    """Run `prompt` through the artifact's graph, and write or compare each operator's output.

    Args:
        artifact: An artifact, or a `.pt2` export, whose tensors are named after its program's nodes.
        question: An encoder's first segment, before `prompt`, as in `predict`.
        pair: A sequence classifier's second segment, after `prompt`.
        out: The safetensors file to write.
        against: A safetensors file with any subset of the same tensor names, or of the node names of the artifact's
            exported program. Padding rows after the prompt's are ignored.
        tolerance: The relative L2 error above which a tensor of `against` differs.
    """
    if out is None and against is None:
        raise InputError("pass --out to write the tensors, or --against to compare them with another dump")
    require_positive(tolerance=tolerance)
    validate_output_file(out, overwrite=overwrite)
    other_tensors = None
    if against is not None:
        other_tensors = read_tensors(Path(against))
        if not other_tensors:
            raise InputError(f"{against} holds no tensors")
        if out is not None and Path(out).exists() and Path(out).samefile(against):
            raise InputError(f"--out would replace {against}, the file to compare with")

    model = load(
        artifact, device=device, dtype=dtype, qlevel=qlevel, kv_format=kv_format, tokenizer=tokenizer, revision=revision
    )
    is_export = is_program(Path(model.checkpoint.name))
    if not is_export:
        model.require_artifact()
    sample = _create_sample(model, prompt, question=question, pair=pair)
    # Each label of an artifact's graph has a slash, and no node name of a program has one.
    if is_export or (other_tensors is not None and not any("/" in name for name in other_tensors)):
        recording = _record_program_outputs(model, sample, is_export=is_export)
        outputs = recording.outputs
        if other_tensors is not None:
            other_tensors = {
                name: tensor for name, tensor in other_tensors.items() if name not in recording.layout_names
            }
            if not other_tensors:
                raise InputError(f"{against} holds only indices, masks and views of the cache, which are not compared")
    else:
        outputs = _record_graph_outputs(model, sample)

    tensors = {name: output.tensor for name, output in outputs.items()}
    result: DumpResult = {
        **model.describe(uses_engine=False),
        "tensors": len(tensors),
        "written": None if out is None else str(out),
    }
    if other_tensors is not None:
        other_tensors = _remove_padding(other_tensors, outputs, file_name=str(against))
        first_difference = _find_first_difference(other_tensors, tensors, tolerance)
        result["compared"] = len(other_tensors)
        result["valid"] = first_difference is None
        result["first_difference"] = first_difference
    if out is not None:
        write_tensors(Path(out), tensors)
    return result


def _create_sample(model: Model, prompt: str | Sequence[int], *, question: str | None, pair: str | None) -> Sample:
    if question is None and pair is None:
        sample = Sample(model.tokenize(prompt))
    else:
        if not isinstance(prompt, str):
            raise InputError(f"with --question or --pair, prompt must be a string, got {type(prompt).__name__}")
        samples = create_task(model, prompt, question=question, pair=pair).samples
        if len(samples) > 1:
            raise InputError(f"the prompt is split into {len(samples)} features, and a dump holds one; shorten it")
        sample = samples[0]
    if len(sample.tokens) > MAX_PROMPT_TOKENS:
        raise InputError(f"the prompt has {len(sample.tokens)} tokens, and the limit for a dump is {MAX_PROMPT_TOKENS}")
    model.limits.check(sample.tokens)
    return sample


@torch.inference_mode()
def _run_sample(graph: Callable[..., Tensor], cache: CacheShape | None, sample: Sample, device: torch.device) -> None:
    if cache is None:
        _, batch = next(iter_batches([sample], len(sample.tokens), causal=False, device=device))
        graph(batch)
    else:
        list(run_teacher_forced(graph, cache, sample.tokens, device))


def _record_graph_outputs(model: Model, sample: Sample) -> dict[str, NodeOutput]:
    """Return each operator's output by its label, in graph order."""
    outputs: dict[str, NodeOutput] = {}

    def record_output(node: fx.Node, value: Any) -> None:
        if node.op.startswith("call") and isinstance(value, Tensor) and value.ndim != KV_CACHE_NDIM:
            has_token_rows = value.shape[:1] == (len(sample.tokens),)
            outputs[get_node_label(node)] = NodeOutput(value.to("cpu", copy=True), 0 if has_token_rows else None)

    graph = functools.partial(run_graph_module, model.graph, observer=record_output)
    _run_sample(graph, model.lowered.cache, sample, model.device)
    return outputs


def _record_program_outputs(model: Model, sample: Sample, *, is_export: bool) -> RecordingInterpreter:
    """Run the export's program, or the one that `export` would write for the artifact."""
    num_tokens = len(sample.tokens)
    if is_export:
        program = Program.open(Path(model.checkpoint.name))
        bucket = program.bucket
        if bucket is not None and num_tokens > bucket.tokens:
            raise InputError(f"the prompt has {num_tokens} tokens, and one call of the program takes {bucket.tokens}")
        name = program.names[0]
        cache = program.cache
        device = model.device
        module = load_program(program.directory / f"{name}.pt2", device)
    else:
        assert model.qlevel is not None
        device = torch.device("cpu")  # as in `export`
        lowered = Model.from_artifact(
            model.checkpoint, model.require_artifact(), qlevel=model.qlevel, device=device, dtype=model.dtype
        ).lowered
        bucket = None if model.qlevel == DYNAMIC_SHAPE_QLEVEL else _create_bucket(model, num_tokens)
        name = list_program_names(bucket, lowered.cache)[0]
        cache = lowered.cache
        if cache is not None and bucket is not None:
            cache = cache._replace(static_paging=bucket.paging)
        module = create_runnable_module(export_program(lowered, bucket, name))
    recording = RecordingInterpreter(module, bucket, num_tokens)
    _run_sample(create_runner({name: recording.run}, bucket), cache, sample, device)
    return recording


def _create_bucket(model: Model, num_tokens: int) -> Bucket:
    """Return static shapes whose programs have the node names of a default export."""
    attention = next(iter(trace(model.checkpoint.model).attentions.values()))
    other_sizes = (attention.num_heads, attention.num_kv_heads)
    num_rows = max(num_tokens, MIN_PROGRAM_ROWS)
    while num_rows in other_sizes:  # the padded dimension is recognized by its size
        num_rows += 1
    context = min(defaults.EXPORT_CONTEXT, model.limits.max_model_len)
    return Bucket(tokens=num_rows, sequences=1, context=context, cache=defaults.CACHE)


def _remove_padding(
    tensors: Mapping[str, Tensor], expected: Mapping[str, NodeOutput], file_name: str
) -> dict[str, Tensor]:
    """Return `tensors` in the shapes of `expected`, or raise `InputError` for another name or shape."""
    unpadded_tensors = {}
    for name, tensor in tensors.items():
        if name not in expected:
            raise InputError(f"{file_name} holds {name}, which is not a node of the graph at this qlevel")
        shape = expected[name].tensor.shape
        dim = expected[name].token_dim
        unpadded_tensors[name] = tensor
        if dim is not None and tensor.ndim == len(shape) and tensor.shape[dim] > shape[dim]:
            unpadded_tensors[name] = tensor.narrow(dim, 0, shape[dim])
        if unpadded_tensors[name].shape != shape:
            raise InputError(f"{name} has shape {list(tensor.shape)} in {file_name}, and {list(shape)} in the graph")
    return unpadded_tensors


def _find_first_difference(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> TensorDifference | None:
    """Describe the first tensor, in the order of `expected`, whose relative L2 error exceeds `tolerance`."""
    for name, expected_tensor in expected.items():
        if name not in actual:
            continue
        actual_values = actual[name].double()
        expected_values = expected_tensor.double()
        is_different = actual_values != expected_values
        # Masked attention scores are -inf in both tensors, and their difference would be NaN.
        is_compared = is_different | expected_values.isfinite()
        error = compute_relative_error(actual_values[is_compared], expected_values[is_compared])
        if not error <= tolerance:  # also true for NaN
            return {
                "node": name,
                "error": error,
                "differing_values": int(is_different.sum()),
                "values": is_different.numel(),
            }
    return None
