"""Which artifacts a compressed-tensors checkpoint can represent, such that vLLM loads it."""

from collections.abc import Iterator

from octavo.errors import InputError
from octavo.quant.graph.specs import LinearSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import INPUT_QPARAMS, QParams
from octavo.quant.recipe import AttentionScheme, LinearScheme

SUPPORTED_ATTENTION = AttentionScheme(format="fp8", scale="head", query="static")
ATTENTION_MODULE_SUFFIX = ".self_attn"  # transformers and vLLM load KV-cache scales only under this module name

# The shipped recipe to suggest for a format, where it is not named after the format.
_EXPORTABLE_RECIPES = {"int8": "folded", "int4": "w4a16", "fp8-block": "fp8"}


def require_exportable(qparams: QParams, traced: TracedModel) -> None:
    """Raise `InputError` for the first feature of `qparams` that compressed-tensors or vLLM does not support."""
    feature = next(find_unsupported_features(qparams, traced), None)
    if feature is not None:
        format_name = next((scheme.format for scheme in qparams.linears.values()), "int8")
        recipe_name = _EXPORTABLE_RECIPES.get(format_name, format_name)
        raise InputError(f"compressed-tensors cannot represent {feature}; the recipe `{recipe_name}` can be exported")


def collect_export_warnings(qparams: QParams, kv_scales: str) -> list[str]:
    """List the ways in which a loader of the export computes something other than the artifact."""
    warnings = []
    schemes = qparams.linears.values()
    if qparams.attentions and kv_scales == "tensor":
        warnings.append(
            "each layer's per-head KV-cache scales were replaced by their maximum, which every vLLM attention backend "
            "loads; evaluate the export itself, or keep them with --kv-scales head"
        )
    if any(scheme.hadamard for scheme in schemes):
        warnings.append(
            "this checkpoint needs its transform_config, which vLLM applies (without tensor parallelism) and "
            "transformers' from_pretrained ignores; see docs/export.md, or export the recipe `folded`"
        )
    if any(scheme.weight_only and scheme.format in ("mxfp4", "mxfp8") for scheme in schemes):
        warnings.append("on a GPU with MX kernels, vLLM also quantizes the activations of weight-only MX layers")
    return warnings


def get_runtime_scheme(scheme: LinearScheme) -> LinearScheme:
    """Keep only the fields that a config group describes."""
    return LinearScheme(
        format=scheme.format,
        weight_only=scheme.weight_only,
        scale=scheme.scale,
        zero_point=scheme.zero_point,
        group_size=scheme.group_size,
        weight_zero_point=scheme.weight_zero_point,
    )


def find_unsupported_features(qparams: QParams, traced: TracedModel) -> Iterator[str]:
    """Describe each feature that prevents the export. `qparams` need not have tensors."""
    if not qparams.linears:
        yield "a model without quantized weights"
    if qparams.gelu != "model":
        yield f"`gelu: {qparams.gelu}`, which replaces the model's activation function"

    for name, scheme in qparams.linears.items():
        yield from _find_unsupported_linear_features(traced.linears[name], scheme)

    for names in _list_fused_layers(traced):
        schemes = {get_runtime_scheme(qparams.linears[name]) if name in qparams.linears else None for name in names}
        if len(schemes) > 1:
            yield f"different formats in {' and '.join(names)}, which vLLM fuses"
        if len({qparams.linears[name].hadamard for name in names if name in qparams.linears}) > 1:
            yield f"different Hadamard rotations in {' and '.join(names)}, which vLLM fuses"
        if not qparams.have_equal_scalars(names, (*INPUT_QPARAMS, "weight_global_scale")):
            yield f"different scales in {' and '.join(names)}, which vLLM fuses"

    for name, attention in qparams.attentions.items():
        if not name.endswith(ATTENTION_MODULE_SUFFIX):
            yield "8-bit attention in this architecture, whose scales loaders skip (export with --kv-format float)"
        if attention != SUPPORTED_ATTENTION:
            yield (
                f"this {attention.format.upper()} KV cache, only FP8 with static per-head scales "
                "(or export with --kv-format float)"
            )


def _find_unsupported_linear_features(linear: LinearSpec, scheme: LinearScheme) -> Iterator[str]:
    if scheme.smoothing and not scheme.fold:
        yield f"the smoothing that {linear.name} applies at run time"
    if scheme.hadamard and linear.bias_name is not None:
        yield f"the Hadamard rotation of {linear.name}, because vLLM supports none in a layer with a bias"
    if scheme.hadamard and linear.block_index is None:
        yield f"the Hadamard rotation of {linear.name}, because vLLM applies none to the head"
    group_size = scheme.number_format.group_size
    if group_size and linear.in_features % group_size:
        yield f"{linear.name}, whose {linear.in_features} input features are not a multiple of {group_size}"


def _list_fused_layers(traced: TracedModel) -> list[list[str]]:
    """List the layers that vLLM merges into `qkv_proj` and `gate_up_proj`."""
    qkv = [[spec.q_proj.name, spec.k_proj.name, spec.v_proj.name] for spec in traced.attentions.values()]
    gate_up = [[mlp.gate.name, mlp.up.name] for mlp in traced.gated_mlps]
    return qkv + gate_up
