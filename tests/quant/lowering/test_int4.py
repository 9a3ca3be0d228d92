"""INT4 weights with zero points through qlevels 2 to 4, against transformers on the dequantized weights."""

import copy

import pytest
import torch

import octavo
from octavo import InputError, ops
from octavo.generators.prompt_logits import run_teacher_forced
from octavo.ops.head import Head
from octavo.quant.graph.analysis import find_calls
from octavo.quant.graph.tracing import trace
from octavo.quant.lowering.lower import lower
from octavo.quant.lowering.split_head import split_head
from octavo.quant.qparams import LinearQParams, QParams
from octavo.quant.recipe import LinearScheme
from tests import tiny
from tests.support.oracles import compute_reference_logits

CPU = torch.device("cpu")
GROUP_SIZE = 128  # the MLP's 192 input features end in a shorter group
SCHEME = LinearScheme(format="int4", weight_only=True, group_size=GROUP_SIZE, weight_zero_point=True)


@pytest.fixture(scope="module")
def random_int4_model():
    """Return the traced model, random INT4 weights and qparams, and the transformers model that they represent."""
    reference = tiny.build_model("llama", attention_bias=True, mlp_bias=True).requires_grad_(False)
    checkpoint = octavo.load(copy.deepcopy(reference), device="cpu").checkpoint
    traced = trace(checkpoint.model)
    weights = dict(checkpoint.weights)
    qparams = QParams()
    for name, spec in traced.linears.items():
        values = torch.randint(-8, 8, (spec.out_features, spec.in_features))
        group_indices = torch.arange(spec.in_features) // GROUP_SIZE
        scale = 0.005 + 0.01 * torch.rand(spec.out_features, group_indices[-1] + 1)
        zero_point = torch.randint(-3, 3, scale.shape, dtype=torch.int8)
        weights[spec.weight_name] = SCHEME.number_format.pack(values.float())
        qparams.set_layer(name, LinearQParams(SCHEME, scale, weight_zero_point=zero_point))
        reference.get_submodule(name).weight.copy_((values - zero_point[:, group_indices]) * scale[:, group_indices])
    return traced, weights, qparams, reference


@pytest.mark.parametrize("qlevel", [2, 3, 4])
@pytest.mark.parametrize(("length", "tolerance"), [(5, 0.02), (70, 1e-5)], ids=["bfloat16_kernel", "float32_kernel"])
def test_logits_and_split_head_match_transformers(length, tolerance, qlevel, random_int4_model):
    traced, weights, qparams, reference = random_int4_model
    (prompt,) = tiny.sample_prompts(length)
    expected = compute_reference_logits(reference, [prompt])
    lowered = lower(traced, weights, qparams, qlevel, CPU, torch.float32)
    (logits,) = run_teacher_forced(lowered.graph, lowered.cache, prompt, CPU)
    (head_operands,) = run_teacher_forced(split_head(lowered.graph), lowered.cache, prompt, CPU)
    assert (logits - expected).norm() < tolerance * expected.norm()
    assert (Head(*head_operands).compute_logits() - expected).norm() < tolerance * expected.norm()


def test_qlevel_4_fuses_layers_and_keeps_weights_packed(random_int4_model):
    traced, weights, qparams, _ = random_int4_model
    module = lower(traced, weights, qparams, 4, CPU, torch.float32).graph
    assert len(find_calls(module.graph, ops.linear_w4a16)) == 2 * 4 + 1  # four GEMMs per block, and the head
    assert not find_calls(module.graph, ops.activation)
    weight_bytes = sum(tensor.nbytes for name, tensor in module.named_buffers() if name.endswith("proj.weight"))
    assert weight_bytes == sum(tensor.nbytes for name, tensor in weights.items() if name.endswith("proj.weight"))


@pytest.mark.parametrize(
    ("corrupt", "message"), [(lambda x: x + 8, r"outside \[-8, 7\]"), (lambda x: x[:1], "expected torch.int8")]
)
def test_invalid_weight_zero_point_raises_input_error(corrupt, message, random_int4_model):
    _, _, qparams, _ = random_int4_model
    qparams.validate()
    key = "lm_head.weight_zero_point"
    with pytest.raises(InputError, match=message):
        qparams.with_tensors(qparams.tensors | {key: corrupt(qparams.tensors[key])}).validate()
