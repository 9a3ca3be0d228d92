"""Writing an artifact as a compressed-tensors checkpoint. Call `require_exportable` first."""

from pathlib import Path

import torch
from torch import Tensor

from octavo.quant.artifact.artifact import Artifact
from octavo.quant.export.compressed_tensors.config_building import build_quantization_config
from octavo.quant.export.compressed_tensors.hadamard import build_transform_config, create_transform_tensors
from octavo.quant.export.compressed_tensors.schemes import is_packed_to_int32
from octavo.quant.graph.specs import AttentionSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import AttentionQParams, LinearQParams, expand_to_query_heads
from octavo.utils.output_file import write_json
from octavo.utils.safetensors_io import write_tensors
from octavo.utils.text_io import read_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def write_weights(artifact: Artifact, traced: TracedModel, directory: Path, *, kv_scales: str) -> None:
    """Write `model.safetensors`. `kv_scales` is "tensor" or "head"."""
    tensors = dict(artifact.weights) | create_transform_tensors(artifact.qparams)
    for name in artifact.qparams.linears:
        qweight = tensors.pop(traced.linears[name].weight_name)
        layer_tensors = _convert_linear(qweight, artifact.qparams.get_linear(name))
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in layer_tensors.items()}
    for name in artifact.qparams.attentions:
        layer_tensors = _convert_attention(traced.attentions[name], artifact.qparams.get_attention(name))
        if kv_scales == "tensor":  # the largest scale clips no head
            layer_tensors = {suffix: scale.max().view(1) for suffix, scale in layer_tensors.items()}
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in layer_tensors.items()}
    write_tensors(directory / WEIGHTS_FILE, tensors)


def update_config(
    artifact: Artifact,
    traced: TracedModel,
    directory: Path,
    *,
    has_tied_head: bool,
    attention_class: str,
    kv_scales: str,
) -> None:
    """Add `quantization_config` to the float model's `config.json` in `directory`."""
    from compressed_tensors import ModelCompressor, QuantizationConfig  # deferred: slow to import
    from compressed_tensors.transform import TransformConfig

    config = read_json(directory / CONFIG_FILE)
    if not has_tied_head:
        config["tie_word_embeddings"] = False  # otherwise a loader would replace the stored head
    if artifact.retrained:
        config["retrained"] = True
    write_json(directory / CONFIG_FILE, config)
    quantization = build_quantization_config(
        artifact.qparams, traced, attention_class=attention_class, kv_scales=kv_scales
    )
    transforms = build_transform_config(artifact.qparams, traced)
    compressor = ModelCompressor(
        quantization_config=QuantizationConfig.model_validate(quantization),
        transform_config=None if transforms is None else TransformConfig.model_validate(transforms),
    )
    compressor.update_config(str(directory))


def _convert_linear(qweight: Tensor, qparams: LinearQParams) -> dict[str, Tensor]:
    """Return a layer's tensors by their suffix in the checkpoint. Folded smoothing is already in the weights."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    scalars = {
        "weight_global_scale": qparams.weight_global_scale,
        "input_scale": qparams.input_scale,
        "input_global_scale": qparams.input_global_scale,
        "input_zero_point": qparams.input_zero_point,
    }
    tensors = {suffix: scalar.flatten() for suffix, scalar in scalars.items() if scalar is not None}
    tensors["weight_scale"] = qparams.weight_scale

    number_format = qparams.scheme.number_format
    num_bits = number_format.element.bits
    if qparams.weight_zero_point is not None:
        tensors["weight_zero_point"] = pack_to_int32(qparams.weight_zero_point, num_bits, packed_dim=0).contiguous()
    if is_packed_to_int32(qparams.scheme):
        # Octavo stores INT4 in this layout already.
        tensors["weight_packed"] = qweight if qweight.dtype == torch.int32 else pack_to_int32(qweight, num_bits)
        tensors["weight_shape"] = torch.tensor(number_format.get_unpacked_shape(qweight.shape))
    elif num_bits < 8:
        tensors["weight_packed"] = qweight
    else:
        tensors["weight"] = qweight
    return tensors


def _convert_attention(attention: AttentionSpec, qparams: AttentionQParams) -> dict[str, Tensor]:
    """Return the query, key and value scales, each [num_heads, 1, 1]."""
    assert qparams.q_scale is not None
    head_size = attention.head_size
    # Octavo's query scale includes K's.
    k_scale_per_query_head = expand_to_query_heads(qparams.k_scale, attention.query_width, head_size)[:, ::head_size]
    scales = {
        "q_scale": qparams.q_scale / k_scale_per_query_head,
        "k_scale": qparams.k_scale[:, ::head_size],
        "v_scale": qparams.v_scale[:, ::head_size],
    }
    return {suffix: scale.reshape(-1, 1, 1) for suffix, scale in scales.items()}
