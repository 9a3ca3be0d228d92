"""The `generate` command."""

from collections.abc import Sequence
from typing import Any

import torch

from octavo import defaults
from octavo.runtime.loader import load
from octavo.runtime.model import GenerateResult
from octavo.runtime.prompts import Prompts


def generate(
    model: Any,
    prompts: Prompts,
    *,
    max_new_tokens: int = defaults.MAX_NEW_TOKENS,
    min_new_tokens: int = 0,
    stop_ids: Sequence[int] | None = None,
    chat: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    logprobs: int | None = None,
    beams: int = 1,
    length_penalty: float = 1.0,
    early_stopping: bool | str = False,
    cache: str = defaults.CACHE,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> GenerateResult:
    """Load `model` and complete each prompt. The options are those of `Model.generate` and `load`."""
    loaded_model = load(
        model,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    return loaded_model.generate(
        prompts,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        stop_ids=stop_ids,
        chat=chat,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        logprobs=logprobs,
        beams=beams,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
    )
