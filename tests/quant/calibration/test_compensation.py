import pytest

from tests import tiny
from tests.quant.calibration.helpers import calibrate_in_memory, compute_kl_from_reference

INT4_GPTQ = {"format": "int4", "group_size": 32, "weight_zero_point": True, "rounding": "gptq"}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gptj", "bert"])
def test_error_compensation_lowers_the_held_out_kl(architecture):
    reference = tiny.build_model(architecture)
    calibration_prompts = tiny.sample_prompts(*[100] * 20)
    held_out_prompts = tiny.sample_prompts(*[100] * 10, seed=1)

    def compute_held_out_kl(error_compensation):
        recipe = {"linear": INT4_GPTQ | {"error_compensation": error_compensation}, "head": {}}
        model = calibrate_in_memory(reference, recipe, calibration_prompts)
        return compute_kl_from_reference(model, reference, held_out_prompts)

    assert compute_held_out_kl(error_compensation=True) < compute_held_out_kl(error_compensation=False)
