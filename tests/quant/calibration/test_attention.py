import pytest

from tests import tiny
from tests.quant.calibration.helpers import calibrate_in_memory, compute_kl_from_reference
from tests.support.oracles import compute_kl, compute_logits, compute_reference_logits


def quantize_attention_only(reference, scheme, prompts):
    return calibrate_in_memory(reference, {"linear": {"format": "float"}, "attention": scheme}, prompts)


def test_balanced_and_rotated_key_scales_each_lower_the_kl():
    reference = tiny.build_model("llama")
    for block in reference.model.layers:  # as in trained models, a few rotary pairs dominate the scores
        block.self_attn.q_proj.weight.data[::16] *= 12
    calibration_prompts = tiny.sample_prompts(40, 90, 300, 700)
    kl = {}
    for scale in ("channel", "balanced", "rotated"):
        model = quantize_attention_only(reference, {"scale": scale, "query": "static"}, calibration_prompts)
        kl[scale] = compute_kl_from_reference(model, reference, tiny.sample_prompts(300, seed=1))
    assert kl["rotated"] < kl["balanced"] < kl["channel"]


def test_token_scales_have_a_lower_kl_than_static_scales():
    reference = tiny.build_model("llama")
    kl = {}
    for scale in ("rotated", "token"):
        model = quantize_attention_only(reference, {"scale": scale}, tiny.sample_prompts(40, 90, 300))
        kl[scale] = compute_kl_from_reference(model, reference, tiny.sample_prompts(300, seed=1))
    assert kl["token"] < 0.7 * kl["rotated"]


def test_zero_points_lower_the_error_of_asymmetric_values():
    reference = tiny.build_model("bert")
    for block in reference.bert.encoder.layer:
        block.attention.self.value.bias.data += 4
    prompts = tiny.sample_prompts(*[100] * 8)
    expected = compute_reference_logits(reference, prompts)

    def compute_error(zero_point):
        model = quantize_attention_only(
            reference, {"scale": "head", "query": "static", "zero_point": zero_point}, prompts
        )
        return (compute_logits(model, prompts) - expected).norm()

    assert compute_error(zero_point=True) < 0.9 * compute_error(zero_point=False)


@pytest.mark.parametrize("query", ["token", "static"])
@pytest.mark.parametrize("scale", ["channel", "balanced", "rotated", "token"])
def test_key_scales_do_not_clip_beyond_the_calibration_length(scale, query):
    rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    reference = tiny.build_model("llama", attention_bias=True, rope_parameters=rope_parameters)
    for block in reference.model.layers:  # low-frequency pairs that start in one channel and rotate into the other
        block.self_attn.k_proj.bias.data.view(2, 32)[:, 10:16] = 10
    model = quantize_attention_only(reference, {"scale": scale, "query": query}, tiny.sample_prompts(*[16] * 40))
    long_prompts = tiny.sample_prompts(1500)
    expected = compute_reference_logits(reference, long_prompts)
    actual = compute_logits(model, long_prompts)
    assert compute_kl(expected[-200:], actual[-200:], True) < 1e-3
