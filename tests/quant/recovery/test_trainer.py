import dataclasses

import pytest
import torch

import octavo
from tests.quant.recovery.helpers import CONFIG, SHORT_RUN, WINDOWS, calibrate_artifact, create_trainer
from tests.support.oracles import compute_kl, compute_logits

MIXED_RECIPE = {"linear": {"format": "mxfp8"}, "layers": {"*.mlp.*": {"format": "nvfp4"}, 0: {"format": "float"}}}
CASES = [("llama", "nvfp4"), ("llama", "folded"), ("llama", MIXED_RECIPE), ("gptj", "default"), ("gptj", "mlperf")]


@pytest.fixture(scope="module", params=CASES, ids=["nvfp4", "folded", "mixed", "gptj-default", "gptj-mlperf"])
def artifact(request, checkpoints, tmp_path_factory):
    architecture, recipe = request.param
    return calibrate_artifact(checkpoints[architecture], tmp_path_factory.mktemp("artifact"), recipe)


def test_student_starts_as_the_artifact(artifact):
    trainer = create_trainer(artifact)
    model = octavo.load(artifact, qlevel=2, dtype="float32")
    float_model = octavo.load(model.load_float_checkpoint().name, dtype="float32")
    prompts = WINDOWS.tolist()
    expected_kl = compute_kl(compute_logits(float_model, prompts), compute_logits(model, prompts), True)
    assert trainer.evaluate_kl(WINDOWS.to(model.device)) == pytest.approx(expected_kl, rel=0.1)

    schemes = {f"{name}.weight": scheme for name, scheme in model.artifact.qparams.linears.items()}
    weights = {name: weight.cpu() for block in trainer.iter_stored_weights() for name, weight in block.items()}
    assert {name for name, weight in weights.items() if weight.ndim == 2} == schemes.keys()
    for name, weight in weights.items():
        unpack = schemes[name].number_format.unpack if name in schemes else torch.Tensor.float
        assert torch.equal(unpack(weight), unpack(model.artifact.weights[name])), name


def test_gradients_reach_every_master_weight(artifact):
    trainer = create_trainer(artifact)
    trainer.compute_gradients(step=0)
    for name, parameter in trainer.parameters.items():
        assert parameter.dtype == torch.float32
        assert parameter.grad.any(), name


@pytest.mark.slow
def test_refit_lowers_the_held_out_kl(artifact, tmp_path):
    result = octavo.recover(artifact, tmp_path, **SHORT_RUN | {"steps": 1, "refit": 512})
    assert result["history"]["0"] < result["kl_before"]


def test_each_epoch_visits_every_window_once_in_a_new_order():
    windows = torch.arange(12)
    config = dataclasses.replace(CONFIG, seed=-1)
    first, second = torch.cat([config.select_local_windows(windows, step) for step in range(6)]).split(12)
    assert sorted(first.tolist()) == sorted(second.tolist()) == windows.tolist()
    assert not torch.equal(first, second)
