"""The interpreter and its fake-quantization overrides."""

import pytest
import torch

import octavo
from octavo.ops.step import Sample, iter_batches
from octavo.quant.graph.tracing import trace
from octavo.quant.lowering.levels import FakeQuantLevel
from octavo.quant.qparams import LinearQParams, QParams
from octavo.quant.recipe import LinearScheme
from octavo.quant.simulation.fake_quant import ClippingCounter, EagerBackend, create_overrides
from octavo.quant.simulation.interpreter import Interpreter, load_constants, run_graph_module, select_live_values
from tests import tiny

CPU = torch.device("cpu")
TOKENS = tiny.sample_prompts(24)[0]


def create_batch(is_causal):
    _, batch = next(iter_batches([Sample(TOKENS)], len(TOKENS), is_causal, CPU))
    return batch


def prepare_interpreter_inputs(model):
    traced = trace(model.checkpoint.model)
    constants = load_constants(traced.graph.nodes, model.checkpoint.weights, CPU, torch.float32)
    return traced, constants, {traced.input_node: create_batch(traced.is_causal)}


def list_body_nodes(traced):
    return [node for block in traced.blocks for node in block.nodes]


@pytest.mark.parametrize("architecture", ["gptj", "llama"])
def test_blockwise_run_matches_transformers(architecture, checkpoints):
    traced, constants, values = prepare_interpreter_inputs(octavo.load(checkpoints[architecture], device="cpu"))
    for block in traced.blocks:
        values = Interpreter(constants).run(block.nodes, values)
    assert list(values) == [traced.logits_node]
    expected = tiny.build_model(architecture)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(values[traced.logits_node], expected, atol=1e-4, rtol=1e-4)


def test_run_releases_values_after_last_user(checkpoints):
    traced, constants, inputs = prepare_interpreter_inputs(octavo.load(checkpoints["llama"], device="cpu"))
    nodes = traced.blocks[0].nodes + traced.blocks[1].nodes
    observed = []
    live_values = Interpreter(constants).run(nodes, inputs, observer=lambda node, value: observed.append(node))
    all_values = Interpreter(constants).run(nodes, inputs, keep_values=True)
    assert observed == nodes
    assert list(inputs) == [traced.input_node]
    assert all_values.keys() == {traced.input_node, *nodes}
    assert live_values.keys() == select_live_values(nodes, all_values).keys()
    assert len(live_values) == 3  # the batch, the rotary angles and the hidden states


def test_fake_quant_overrides_match_qlevel_2_graph(artifacts):
    model = octavo.load(artifacts["bert"], qlevel=2, device="cpu")
    traced, constants, inputs = prepare_interpreter_inputs(model)
    qparams = model.artifact.qparams
    level = FakeQuantLevel(EagerBackend(constants, CPU), qparams, torch.float32)
    overrides = create_overrides(traced, level, [*qparams.linears, *qparams.attentions])
    logits = Interpreter(constants, overrides=overrides).run(list_body_nodes(traced), inputs)[traced.logits_node]
    assert torch.equal(logits, model.graph(inputs[traced.input_node]))


def test_run_graph_module_matches_forward(artifacts):
    module = octavo.load(artifacts["bert"], device="cpu").graph
    batch = create_batch(is_causal=False)
    observed = {}
    output = run_graph_module(module, batch, observer=observed.__setitem__)
    assert torch.equal(output, module(batch))
    assert list(observed) == list(module.graph.nodes)[1:-1]


def test_clipping_counter_reports_fraction_outside_range(checkpoints):
    spec = trace(octavo.load(checkpoints["llama"]).checkpoint.model).linears["lm_head"]
    qparams = QParams()
    layer = LinearQParams(
        LinearScheme(scale="static"), weight_scale=torch.ones(1, 1), input_scale=torch.tensor([[0.5]])
    )
    qparams.set_layer(spec.name, layer)
    counter = ClippingCounter(qparams, CPU, torch.float32)
    counter.count_linear(spec, {spec.input: torch.tensor([[-64.0, 63.5, 0.0, 70.0]])})
    assert counter.clipped_fractions == {"lm_head": 0.25}
