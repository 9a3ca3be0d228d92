"""Tracing, and the specs of the traced model."""

import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import octavo
from octavo import ops
from octavo.errors import InputError
from octavo.language.layers import Norm
from octavo.ops.step import Batch
from octavo.quant.graph.analysis import find_calls, get_argument, get_module_name
from octavo.quant.graph.folding import plan_residual_rotation
from octavo.quant.graph.specs import RopeSpec
from octavo.quant.graph.tracing import trace
from octavo.quant.recipe import LinearScheme
from tests import tiny

WIDTH = 16


class UngatedBlock(nn.Module):
    """Has a product that is no gated MLP, and a norm that is not on the residual stream."""

    def __init__(self):
        super().__init__()
        self.norm = Norm(WIDTH, 1e-5, False)
        self.left = nn.Linear(WIDTH, WIDTH)
        self.right = nn.Linear(WIDTH, WIDTH)
        self.inner_norm = Norm(WIDTH, 1e-5, False)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        normalized = self.norm(x)
        return x + self.output(self.inner_norm(self.left(normalized)) * self.right(normalized))


class ToyModel(nn.Module):
    def __init__(self, on_forward=None):
        super().__init__()
        self.on_forward = on_forward
        self.embedding = nn.Embedding(10, WIDTH)
        self.blocks = nn.ModuleList([UngatedBlock(), UngatedBlock()])
        self.head = nn.Sequential(Norm(WIDTH, 1e-5, False), nn.Linear(WIDTH, 10))

    def forward(self, batch):
        x = self.embedding(batch.tokens)
        if self.on_forward:
            self.on_forward()
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.fixture(scope="module")
def traced_models(checkpoints):
    return {name: trace(octavo.load(directory).checkpoint.model) for name, directory in checkpoints.items()}


def test_tracing_does_not_affect_other_threads():
    layer = nn.Linear(4, 4)
    x = torch.ones(4)
    outputs = []

    def run_layer_in_thread():
        with ThreadPoolExecutor(1) as executor:
            outputs.append(executor.submit(layer, x).result())

    traced = trace(ToyModel(on_forward=run_layer_in_thread))
    assert len(outputs) == 1
    assert torch.equal(outputs[0], layer(x))
    assert len(traced.linears) == 7


def test_tracing_does_not_modify_model():
    model = ToyModel()
    assert str(trace(model).graph) == str(trace(model).graph)
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_linear_specs_match_transformers(architecture, traced_models):
    modules = tiny.build_model(architecture).named_modules()
    expected = {name: tuple(module.weight.shape) for name, module in modules if isinstance(module, nn.Linear)}
    traced = traced_models[architecture]
    assert {name: (spec.out_features, spec.in_features) for name, spec in traced.linears.items()} == expected
    assert [block.index for block in traced.blocks] == [None, 0, 1, None]
    assert sorted(name for block in traced.blocks for name in block.constant_names) == sorted(traced.shapes)
    assert traced.is_causal == (architecture != "bert")


@pytest.mark.parametrize(
    ("architecture", "num_kv_heads", "rope"),
    [("llama", 2, RopeSpec(16, interleaved=False)), ("gptj", 4, RopeSpec(8, interleaved=True)), ("bert", 4, None)],
)
def test_attention_specs_match_config(architecture, num_kv_heads, rope, traced_models):
    _, attention = traced_models[architecture].attentions.values()
    assert (attention.block_index, attention.head_size, attention.num_heads) == (1, 32, 4)
    assert (attention.num_kv_heads, attention.rope) == (num_kv_heads, rope)
    assert attention.v_proj.node is attention.value


def test_llama_groups_have_foldable_producers(traced_models):
    traced = traced_models["llama"]
    groups = traced.group_linears(dict.fromkeys(traced.linears, LinearScheme()), traced.blocks[1])
    assert [len(group.linears) for group in groups] == [3, 1, 2, 1]
    assert [get_module_name(group.foldable_producer).removeprefix("model.layers.0.") for group in groups] == [
        "input_layernorm",
        "self_attn.v_proj",
        "post_attention_layernorm",
        "mlp.up_proj",
    ]
    assert [mlp.gate.name for mlp in traced.gated_mlps] == [f"model.layers.{index}.mlp.gate_proj" for index in (0, 1)]


def test_block_index_comes_from_module_list():
    traced = trace(ToyModel())
    assert traced.linears["blocks.1.output"].block_index == 1
    assert traced.linears["head.1"].block_index is None


def test_product_without_activation_is_not_gated_mlp():
    traced = trace(ToyModel())
    assert len(find_calls(traced.graph, operator.mul)) == 2
    assert traced.gated_mlps == []
    (group,) = traced.group_linears({"blocks.0.output": LinearScheme()})
    assert group.foldable_producer is None


def test_rotation_preserves_logits_and_skips_inner_norms():
    torch.manual_seed(0)
    model = ToyModel()
    weights = {name: torch.randn_like(weight) / 2 for name, weight in model.state_dict().items()}
    transforms = plan_residual_rotation(trace(model), weights)
    rotated = weights | {name: transform(weights[name]) for name, transform in transforms.items()}
    batch = Batch(torch.arange(10), None, None, None, None)
    expected = torch.func.functional_call(model, weights, (batch,))
    actual = torch.func.functional_call(model, rotated, (batch,))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert "blocks.0.norm.weight" in transforms
    assert "blocks.0.inner_norm.weight" not in transforms


@pytest.mark.parametrize("architecture", ["bert", "gptj"])
def test_rotation_rejects_layer_norm(architecture, traced_models):
    with pytest.raises(InputError, match="needs RMSNorm"):
        plan_residual_rotation(traced_models[architecture], {})


def test_with_gelu_returns_modified_copy(traced_models):
    def get_functions(traced):
        return {get_argument(node, "function") for node in find_calls(traced.graph, ops.activation)}

    assert get_functions(traced_models["bert"].with_gelu("tanh")) == {"gelu_tanh"}
    assert get_functions(traced_models["bert"]) == {"gelu"}


def test_get_argument_returns_default_and_rejects_unknown_name(traced_models):
    attention, _ = find_calls(traced_models["llama"].graph, ops.attention)
    assert get_argument(attention, "probabilities") == "float"
    with pytest.raises(KeyError, match="no parameter 'head_dim'"):
        get_argument(attention, "head_dim")
