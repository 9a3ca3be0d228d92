"""The `perplexity` command: a decoder's perplexity on a text, and its KL divergence from a reference model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_integers
from octavo.ops.loss import IGNORED, cross_entropy, kl_divergence
from octavo.runtime.loader import load, load_reference_decoder
from octavo.runtime.model import Model
from octavo.runtime.model_info import ModelInfo
from octavo.utils.logging import track_progress
from octavo.workflow.common.calibration_data import load_token_windows


class PerplexityResult(ModelInfo):
    perplexity: float
    perplexity_ratio: NotRequired[float]  # the model's perplexity divided by the reference's
    kl: NotRequired[float]  # in nats per token
    windows: int
    window: int
    data: str
    template: str


@dataclass
class _LossSums:
    cross_entropy: float = 0.0
    reference_cross_entropy: float = 0.0
    kl: float = 0.0


def perplexity(
    model: Any,
    data: DataSource,
    *,
    against: Any = None,
    window: int = defaults.PERPLEXITY_WINDOW,
    windows: int | None = None,
    skip: int = 0,
    columns: Mapping[str, str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> PerplexityResult:
    """Compute the perplexity over non-overlapping windows of the text.

    Args:
        against: A reference model, which adds `perplexity_ratio` and `kl`. It shares `device`, `dtype` and `tokenizer`.
        window: The number of tokens in a window. An incomplete last window is dropped.
        windows: The maximum number of windows.
        skip: The number of positions at the start of each window that are context only.
    """
    require_integers(1, window=window, windows=windows)
    require_integers(0, skip=skip)
    if skip >= window - 1:
        raise InputError(f"window ({window}) must exceed skip ({skip}) by at least 2, or no token is predicted")
    loads_only_reference = isinstance(model, Model) and against is not None and not isinstance(against, Model)
    loaded_model = load(
        model,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=None if loads_only_reference else tokenizer,
        compile=compile,
        revision=revision,
    )
    loaded_model.require_decoder()
    if isinstance(data, Iterator):
        data = list(data)  # it is read once for each model
    text = load_token_windows(loaded_model, data, window=window, count=windows, columns=columns)

    reference = None
    if against is not None:
        reference = load_reference_decoder(against, loaded_model, dtype=dtype, tokenizer=tokenizer)
        reference_text = load_token_windows(reference, data, window=window, count=windows, columns=columns)
        if reference_text.windows != text.windows or reference.limits.vocab_size != loaded_model.limits.vocab_size:
            raise InputError(
                f"{loaded_model.checkpoint.name} and {reference.checkpoint.name} have different tokenizers or "
                "vocabulary sizes, so their predictions cannot be compared"
            )

    sums = _LossSums()
    for tokens in track_progress(text.windows, "evaluating"):
        _accumulate_losses(sums, loaded_model, reference, tokens, skip)
    window_count = len(text.windows)
    position_count = window_count * (window - skip)
    label_count = position_count - window_count  # the last position of a window has no label
    result: PerplexityResult = {
        "perplexity": math.exp(sums.cross_entropy / label_count),
        "windows": window_count,
        "window": window,
        "data": text.data,
        "template": text.template,
        **loaded_model.describe(uses_engine=False),
    }
    if reference is not None:
        result["perplexity_ratio"] = math.exp((sums.cross_entropy - sums.reference_cross_entropy) / label_count)
        result["kl"] = sums.kl / position_count
    return result


def _accumulate_losses(
    sums: _LossSums, model: Model, reference: Model | None, tokens: Sequence[int], skip: int
) -> None:
    """Add the losses of one window's positions from `skip` on."""
    labels = torch.tensor([*tokens[1:], IGNORED], device=model.device)
    reference_heads = None if reference is None else reference.iter_heads(tokens)
    chunk_start = 0
    for chunk_head in model.iter_heads(tokens):
        chunk_end = chunk_start + len(chunk_head.hidden)
        rows = slice(max(skip - chunk_start, 0), None)
        chunk_labels = labels[chunk_start:chunk_end][rows]
        head = chunk_head.select_rows(rows)
        sums.cross_entropy += cross_entropy(head, chunk_labels).sum().item()
        if reference_heads is not None:
            reference_head = next(reference_heads).select_rows(rows).to(model.device)
            sums.reference_cross_entropy += cross_entropy(reference_head, chunk_labels).sum().item()
            sums.kl += kl_divergence(head, reference_head).sum().item()
        chunk_start = chunk_end
