"""The `mix` command: write a recipe that keeps the most sensitive layers in float."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_integers, require_positive
from octavo.quant.simulation import mixed_precision
from octavo.runtime.loader import load
from octavo.runtime.model import ModelInfo
from octavo.utils.output_file import validate_output_file, write_text
from octavo.utils.text_io import PathLike
from octavo.workflow.common.calibration_data import load_held_out_samples
from octavo.workflow.common.inspection import create_sensitivity_analyzer

BYTES_PER_MEGABYTE = 1e6


class MixResult(ModelInfo):
    recipe: str  # the path of the written recipe
    kept_in_float: list[str]
    kl_before: float
    kl: float
    megabytes_before: float
    megabytes: float  # the size of the weights and qparams after calibration with the written recipe
    data: str
    template: str


def mix(
    artifact: Any,
    out: PathLike,
    *,
    kl: float | None = None,
    megabytes: float | None = None,
    against: Any = None,
    data: DataSource | None = None,
    samples: int = defaults.HELD_OUT_SAMPLES,
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> MixResult:
    """Write to `out` the artifact's recipe, with the layers of the highest KL per added byte kept in float.

    Args:
        kl: the largest allowed mean KL divergence from the float model, on the first `samples` samples of `data`.
        megabytes: the largest allowed size of the weights and qparams. Give either this or `kl`.
        against: the float model. The default is the one that the artifact was calibrated from.
    """
    if (kl is None) == (megabytes is None):
        raise InputError("give exactly one budget: --kl or --megabytes")
    require_positive(kl=kl, megabytes=megabytes)
    require_integers(1, samples=samples)
    validate_output_file(out, overwrite=overwrite)
    model = load(
        artifact,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    stored = model.require_artifact()
    if stored.retrained:
        raise InputError(
            f"{model.checkpoint.name} was retrained, which a recipe cannot express; run mix before recover"
        )
    held_out = load_held_out_samples(model, data, columns=columns, count=samples)
    float_checkpoint = model.load_float_checkpoint(against)
    analyzer = create_sensitivity_analyzer(model, float_checkpoint)
    candidates = mixed_precision.list_linear_candidates(
        traced=analyzer.traced,
        float_weights=float_checkpoint.weights,
        quantized_weights=stored.weights,
        qparams=stored.qparams,
        tied_weight_names=[float_checkpoint.model.head_weight_name] if float_checkpoint.has_tied_head else [],
    )
    min_bytes = stored.nbytes + sum(min(candidate.added_bytes, 0) for candidate in candidates)
    if megabytes is not None and megabytes < min_bytes / BYTES_PER_MEGABYTE:
        raise InputError(
            f"megabytes={megabytes:g} cannot be met: the smallest size that mix can reach is "
            f"{min_bytes / BYTES_PER_MEGABYTE:.5g} MB"
        )

    @functools.cache
    def compute_kl(float_names: tuple[str, ...]) -> float:
        return analyzer.compute_kl(held_out.samples, analyzer.quantized_names.difference(float_names))

    ranked = mixed_precision.rank_candidates(candidates, analyzer.compute_layer_sensitivities(held_out.samples))
    if megabytes is not None:
        selected = mixed_precision.select_for_size_budget(ranked, megabytes * BYTES_PER_MEGABYTE - stored.nbytes)
    else:
        assert kl is not None
        # A float KV cache is ranked last, because it applies to every layer.
        ranked.append(mixed_precision.create_attention_candidate(stored.qparams))
        selected = mixed_precision.select_for_kl_budget(ranked, kl, compute_kl)
    float_names = mixed_precision.get_candidate_names(selected)
    mixed_bytes = stored.nbytes + sum(candidate.added_bytes for candidate in selected)
    result: MixResult = {
        "recipe": str(out),
        "kept_in_float": list(float_names),
        "kl_before": compute_kl(()),
        "kl": compute_kl(float_names),
        "megabytes_before": stored.nbytes / BYTES_PER_MEGABYTE,
        "megabytes": mixed_bytes / BYTES_PER_MEGABYTE,
        "data": held_out.data,
        "template": held_out.template,
        **model.describe(uses_engine=False),
    }
    recipe = mixed_precision.build_mixed_recipe(stored.recipe, analyzer.traced, stored.qparams, float_names)
    write_text(Path(out), yaml.safe_dump(recipe, sort_keys=False))
    return result
