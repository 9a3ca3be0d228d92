"""Verifying an ONNX model in ONNX Runtime against the graph that it was exported from.

Two correct implementations differ by 1 LSB in a few quantized values, and later layers amplify that to the size of
quantization noise. So each quantizer of the graph is compared with its QuantizeLinear node, and the graph continues
from that node's values. No difference propagates, and the tolerances can be tight.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from octavo import ops
from octavo.ops.step import Batch, Sample, pack_samples, to_device
from octavo.quant.export.onnx.operators import UINT8_OFFSET
from octavo.quant.export.onnx.writer import INPUT_NAMES, OUTPUT_NAMES, EncoderHead
from octavo.quant.export.pt2.static_attention import replace_operators
from octavo.quant.export.pt2.verification import ExportMismatchError, compute_relative_error, require_small_error

MAX_MEAN_LSB_ERROR = 0.02  # a scale that is wrong by 1 % gives about ten times as much
OUTPUT_TOLERANCE = 1e-3
CPU = torch.device("cpu")


@torch.inference_mode()
def verify_model(path: Path, graph: fx.GraphModule, head: EncoderHead, samples: list[Sample]) -> float:
    """Return the relative error of the model's outputs on one padded batch, or raise `ExportMismatchError`."""
    inputs = pad_inputs(samples)
    is_token = inputs["attention_mask"].bool()
    outputs, quantized_tensors = _run_model(path, inputs, num_outputs=len(OUTPUT_NAMES[head.output_type]))

    def substitute_quantized_values(**arguments: Any) -> Tensor:
        expected = ops.quantize(**arguments)
        name, padded_values = quantized_tensors.pop(0)
        actual = padded_values.view(*is_token.shape, -1)[is_token].int() - UINT8_OFFSET
        mean_error = float((actual - expected.int()).abs().float().mean())
        if mean_error > MAX_MEAN_LSB_ERROR:
            raise ExportMismatchError(
                f"the values of {name} in ONNX Runtime differ from the artifact's: the mean error of "
                f"{mean_error:.3f} LSB exceeds {MAX_MEAN_LSB_ERROR}"
            )
        return actual.to(expected.dtype)

    batch = Batch(**to_device(pack_samples(samples, causal=False, device=CPU), CPU))
    packed_outputs = replace_operators(graph, {ops.quantize: substitute_quantized_values})(batch)
    token_outputs = packed_outputs.new_zeros(*is_token.shape, packed_outputs.shape[1])
    token_outputs[is_token] = packed_outputs
    expected_output = torch.stack(head.compute_outputs(token_outputs, inputs["attention_mask"]), dim=-1)
    actual_output = torch.stack(outputs, dim=-1)
    if head.pool is None:
        expected_output = expected_output[is_token]
        actual_output = actual_output[is_token]
    error = compute_relative_error(actual_output, expected_output)
    require_small_error("ONNX Runtime's outputs", error, OUTPUT_TOLERANCE)
    return error


def pad_inputs(samples: list[Sample]) -> dict[str, Tensor]:
    """Return the model's int64 [batch, sequence] inputs for `samples`, padded on the right."""
    shape = (len(samples), max(len(sample.tokens) for sample in samples))
    inputs = {name: torch.zeros(shape, dtype=torch.int64) for name in INPUT_NAMES}
    for row, sample in enumerate(samples):
        length = len(sample.tokens)
        inputs["input_ids"][row, :length] = torch.tensor(sample.tokens)
        inputs["attention_mask"][row, :length] = 1
        inputs["token_type_ids"][row, sample.second_segment or length : length] = 1
    return inputs


def _run_model(
    path: Path, inputs: dict[str, Tensor], num_outputs: int
) -> tuple[list[Tensor], list[tuple[str, Tensor]]]:
    """Return the model's outputs, and each QuantizeLinear node's name and output, with default session options."""
    import onnx  # deferred: optional dependencies
    import onnxruntime

    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    for node in nodes:
        model.graph.output.append(onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.UINT8, None))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    tensors = [torch.from_numpy(array) for array in arrays]
    return tensors[:num_outputs], [(node.name, tensor) for node, tensor in zip(nodes, tensors[num_outputs:])]
