"""Converting Octavo's schemes to a checkpoint's `quantization_config`."""

from collections import defaultdict
from typing import Any

from octavo.quant.export.compressed_tensors.compatibility import get_runtime_scheme
from octavo.quant.export.compressed_tensors.schemes import FORMAT_MAPPINGS, KV_CACHE_FIELDS, is_packed_to_int32
from octavo.quant.export.compressed_tensors.targets import LINEAR_CLASS, list_targets
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recipe import LinearScheme


def build_quantization_config(
    qparams: QParams, traced: TracedModel, *, attention_class: str, kv_scales: str
) -> dict[str, Any]:
    """Return the fields of a `QuantizationConfig`.

    Args:
        attention_class: The name of transformers' attention class, such as "LlamaAttention".
        kv_scales: A key of `KV_CACHE_FIELDS`.
    """
    groups = [_build_config_group(scheme, targets) for scheme, targets in _group_targets(qparams, traced).items()]
    compression_formats = {group["format"] for group in groups}
    if qparams.attentions:
        # vLLM accepts a group without weights only if its single target ends in "Attention".
        groups.append({"targets": [attention_class], "input_activations": KV_CACHE_FIELDS[kv_scales]})
    return {
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "format": compression_formats.pop() if len(compression_formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list_targets([name for name in traced.linears if name not in qparams.linears], traced),
        "kv_cache_scheme": KV_CACHE_FIELDS[kv_scales] if qparams.attentions else None,
    }


def _group_targets(qparams: QParams, traced: TracedModel) -> dict[LinearScheme, list[str]]:
    names_by_scheme = defaultdict(list)
    for name, scheme in qparams.linears.items():
        names_by_scheme[get_runtime_scheme(scheme)].append(name)
    # transformers may give an encoder linear layers that Octavo does not run, such as a pooler.
    if len(names_by_scheme) > 1 or not traced.is_causal:
        return {scheme: list_targets(names, traced) for scheme, names in names_by_scheme.items()}
    # vLLM's LM head does not match the class name.
    head_names = [name for name in qparams.linears if traced.linears[name].block_index is None]
    return {scheme: [LINEAR_CLASS, *head_names] for scheme in names_by_scheme}


def _build_config_group(scheme: LinearScheme, targets: list[str]) -> dict[str, Any]:
    mapping = FORMAT_MAPPINGS[scheme.format]
    weights = mapping.weights | {"symmetric": not scheme.weight_zero_point}
    if weights["strategy"] == "group":
        weights["group_size"] = scheme.number_format.group_size
    if scheme.weight_only:
        input_activations = None
    elif scheme.scale == "static":
        input_activations = mapping.static_inputs | {"symmetric": not scheme.zero_point}
    else:
        input_activations = mapping.dynamic_inputs
    return {
        "targets": targets,
        "format": "pack-quantized" if is_packed_to_int32(scheme) else mapping.compression_format,
        "weights": weights,
        "input_activations": input_activations,
    }
