"""Writing an encoder's qlevel 2 graph as `model.onnx`. Call `require_exportable` first."""

import logging
import operator
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from octavo import ops
from octavo.ops.registry import InlineOperators
from octavo.ops.step import Batch
from octavo.quant.export.onnx import operators
from octavo.quant.export.pt2.static_attention import replace_operators
from octavo.quant.graph.analysis import find_calls, get_argument
from octavo.utils.output_file import replace_atomically

MODEL_FILE = "model.onnx"
INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
# Keyed by the model's `output_type`. The names are those of transformers and sentence-transformers.
OUTPUT_NAMES = {"span": ("start_logits", "end_logits"), "classes": ("logits",), "embedding": ("sentence_embedding",)}
EXPORTER_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"  # warns that torchvision is not installed
EXAMPLE_SHAPE = (2, 3)  # the tracer would specialize a size of 1, and equate equal sizes


class EncoderHead(NamedTuple):
    """How the graph's per-token outputs become the model's outputs."""

    output_type: str  # a key of OUTPUT_NAMES
    pool: Callable[[Tensor, Tensor], Tensor] | None  # takes the token outputs and the attention mask

    def compute_outputs(self, token_outputs: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        """Convert [batch, sequence, width] `token_outputs` to the tensors of `OUTPUT_NAMES`."""
        if self.output_type == "span":
            return token_outputs[..., 0], token_outputs[..., 1]
        return (token_outputs if self.pool is None else self.pool(token_outputs, attention_mask),)


@torch.no_grad()
def write_model(graph: fx.GraphModule, head: EncoderHead, path: Path) -> None:
    """Export the float32 qlevel 2 `graph`, with dynamic batch and sequence sizes."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass  # deferred: an optional dependency

    module = _PaddedEncoder(_convert_graph(graph), head).eval()
    example_inputs = tuple(torch.ones(EXAMPLE_SHAPE, dtype=torch.int64) for _ in INPUT_NAMES)
    module(*example_inputs)  # keeps FakeTensors out of the operators' caches of constants
    dynamic_shapes = {name: {0: "batch_size", 1: "sequence_length"} for name in INPUT_NAMES}
    logging.getLogger(EXPORTER_REGISTRY_LOGGER).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)  # about torch's own calls
        warnings.filterwarnings("ignore", message=".*shares the same shape constraints")  # the inputs have one shape
        program = torch.onnx.export(
            module,
            example_inputs,
            dynamo=True,
            opset_version=operators.OPSET_VERSION,
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES[head.output_type],
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces hold local paths
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())


class _PaddedEncoder(nn.Module):
    def __init__(self, model: fx.GraphModule, head: EncoderHead) -> None:
        super().__init__()
        self.model = model
        self._head = head

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, ...]:
        positions = torch.arange(input_ids.shape[1])
        key_mask = attention_mask.bool()[:, None, None]
        # The converted graph does not read `outputs`.
        batch = Batch(tokens=input_ids, positions=positions, segments=token_type_ids, spans=key_mask, outputs=positions)
        with InlineOperators({}):
            token_outputs = self.model(batch)
        return self._head.compute_outputs(token_outputs, attention_mask)


def _convert_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `graph` that runs on padded batches, and calls the functions of `operators`."""
    module = replace_operators(graph, {})
    for linear in find_calls(module.graph, F.linear):
        if get_argument(linear, "weight").target is ops.dequantize:
            _convert_quantized_linear(module, linear)
    for row_selection in module.graph.find_nodes(op="call_method", target="index_select"):
        row_selection.replace_all_uses_with(row_selection.all_input_nodes[0])
    module.graph.eliminate_dead_code()
    replacements: dict[Any, Callable[..., Tensor]] = {
        ops.quantize: operators.quantize,
        ops.dequantize: operators.dequantize,
        ops.dynamic_scale: operators.compute_dynamic_scale,
        ops.attention: operators.attend,
    }
    return replace_operators(module, replacements)


def _convert_quantized_linear(module: fx.GraphModule, linear: fx.Node) -> None:
    """Store the layer's weight as MatMul's operand, so that DequantizeLinear reads an initializer directly."""
    dequantization = get_argument(linear, "weight")
    qweight = get_argument(dequantization, "codes")
    scale = get_argument(dequantization, "scale")
    _update_constant(module, qweight, lambda tensor: (tensor.view(torch.uint8) ^ operators.UINT8_OFFSET).T.contiguous())
    _update_constant(module, scale, torch.flatten)
    x = get_argument(linear, "input")
    has_static_input = x.target is ops.dequantize and get_argument(x, "scale").op == "get_attr"
    if not has_static_input:
        # Given a 2-D weight, ONNX Runtime would select a kernel that quantizes the float input by its own rule.
        _update_constant(module, qweight, lambda tensor: tensor[None])
    arguments = (x, qweight, scale, get_argument(linear, "bias"))
    linear.target = operators.apply_quantized_linear
    linear.args = arguments
    linear.kwargs = {}


def _update_constant(module: fx.GraphModule, constant: fx.Node, convert: Callable[[Tensor], Tensor]) -> None:
    owner_name, _, attribute = str(constant.target).rpartition(".")
    tensor = operator.attrgetter(str(constant.target))(module)
    module.get_submodule(owner_name).register_buffer(attribute, convert(tensor))
