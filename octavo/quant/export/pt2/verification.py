"""Verifying reloaded programs against the graph that they were exported from.

The logits of a static-shape program cannot be compared tightly with that graph's. Masked attention and padded GEMMs
sum in another order, a 1-ULP difference changes a quantized value by 1 LSB, and later layers amplify that to the size
of quantization noise. So the check has two parts, in which no rounding difference can propagate:

1. Each attention operator of the graph is compared with its static-shape replacement, on the same inputs.
2. The reloaded programs' logits are compared with those of the graph with that replacement, at the same shapes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.ops.step import Batch, Cache
from octavo.quant.export.pt2 import static_attention
from octavo.quant.export.pt2.alignment import align_linear_weights
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.static_runner import StaticShapeRunner
from octavo.quant.export.pt2.static_shapes import DECODER_PROGRAM_NAMES, ENCODER_PROGRAM_NAMES, create_static_module
from octavo.quant.lowering.lower import Lowered

LOGIT_TOLERANCE = 1e-5  # both sides run the same arithmetic, and are normally bit-identical
ATTENTION_TOLERANCE = 2e-3  # allows scattered 1-ULP differences in bfloat16 outputs and in 8-bit probabilities
MIN_NORM = 1e-30


class ExportMismatchError(RuntimeError):
    """An exported program does not compute what its artifact does."""


def verify_programs(
    reloaded_graph: Callable[..., Tensor],
    lowered: Lowered,
    bucket: Bucket | None,
    compute_logits: Callable[[Any], Tensor],
) -> float:
    """Return the relative error of the reloaded programs' logits, or raise `ExportMismatchError`.

    Args:
        reloaded_graph: The runner of the programs that were read back from disk.
        lowered: The graph that was exported.
        bucket: The static shapes, or None at qlevel 4.
        compute_logits: Runs a graph on a fixed input, with a KV cache in the programs' layout.
    """
    align_linear_weights(lowered.graph)
    reference_graph: Callable[..., Tensor] = lowered.graph
    if bucket is not None:
        compute_logits(_AttentionVerifier(bucket).instrument_graph(lowered))
        module = create_static_module(lowered, inline_operators=False)
        programs = dict.fromkeys(ENCODER_PROGRAM_NAMES + DECODER_PROGRAM_NAMES, module)
        reference_graph = StaticShapeRunner(programs, bucket)

    expected = compute_logits(reference_graph)
    actual = compute_logits(reloaded_graph)
    mean_logit = expected.mean()  # a common offset would inflate the norm, and changes no probability
    error = compute_relative_error(actual - mean_logit, expected - mean_logit)
    require_small_error("the reloaded program's logits", error, LOGIT_TOLERANCE)
    return error


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of the difference divided by that of `expected`, computed in float64."""
    difference = actual.double() - expected.double()
    return float(difference.norm() / expected.double().norm().clamp(min=MIN_NORM))


def require_small_error(subject: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:  # also true for NaN
        raise ExportMismatchError(
            f"{subject} differ from the artifact's: the relative error {error:.2e} exceeds {tolerance:.0e}"
        )


class _AttentionVerifier:
    """Runs each attention call as the operator, and through the runner's masks and the static-shape replacement.

    The runner's `tokens` input carries row indices here, so it selects the rows of the query for each padded call.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def instrument_graph(self, lowered: Lowered) -> Callable[..., Tensor]:
        replacements: dict[Any, Callable[..., Tensor]] = {
            ops.attention: self._wrap_operator(ops.attention, self._run_packed),
            ops.paged_attention: self._wrap_operator(ops.paged_attention, self._run_paged),
        }
        return static_attention.replace_operators(lowered.graph, replacements)

    @staticmethod
    def _wrap_operator(operator: Callable[..., Tensor], run_static: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def verify_attention(*args: Any, **kwargs: Any) -> Tensor:
            expected = operator(*args, **kwargs)
            error = compute_relative_error(run_static(*args, **kwargs), expected)
            require_small_error("the static-shape attention outputs", error, ATTENTION_TOLERANCE)
            return expected

        return verify_attention

    def _run_packed(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, head_size: int, causal: bool, **options: Any
    ) -> Tensor:
        def attend(rows: Tensor, _positions: Tensor, _segments: Tensor, mask: Tensor) -> Tensor:
            row_options = _select_token_scales(options, rows, len(query))
            return static_attention.attend_packed(
                query[rows], key[rows], value[rows], mask, head_size, causal, **row_options
            )

        runner = StaticShapeRunner(dict.fromkeys(ENCODER_PROGRAM_NAMES, attend), self._bucket)
        return runner(_create_index_batch(len(query), spans))

    def _run_paged(
        self,
        query: Tensor,
        layer: Tensor,
        spans: Tensor,
        decodes: Tensor,
        pages: Tensor,
        lineage: Tensor | None,
        beams: int,
        **options: Any,
    ) -> Tensor:
        def attend(rows: Tensor, _positions: Tensor, _slots: Tensor, table: Tensor, mask: Tensor, _: Any) -> Tensor:
            row_options = _select_token_scales(options, rows, len(query))
            return static_attention.attend_paged(
                query[rows], layer, mask, decodes, table, lineage, beams, **row_options
            )

        batch = _create_index_batch(len(query), spans)
        cache = Cache(layers=[], slots=batch.tokens, decodes=decodes, pages=pages, lineage=lineage, beams=beams)
        return StaticShapeRunner(dict.fromkeys(DECODER_PROGRAM_NAMES, attend), self._bucket)(batch, cache)


def _create_index_batch(num_rows: int, spans: Tensor) -> Batch:
    """Create the batch of one sequence in which every per-token field is the row index."""
    rows = torch.arange(num_rows)
    return Batch(tokens=rows, positions=rows, segments=rows, spans=spans, outputs=rows)


def _select_token_scales(options: dict[str, Any], rows: Tensor, num_rows: int) -> dict[str, Any]:
    """Gather `rows` of the scale options, which are [num_rows, num_heads], or [1, num_heads] if static."""
    names = [name for name in ("query_scale", "key_token_scale", "value_token_scale") if options.get(name) is not None]
    return options | {name: options[name].expand(num_rows, -1)[rows] for name in names}
