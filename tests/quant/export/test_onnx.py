"""ONNX Runtime, with its default options, computes what the artifact does."""

import numpy as np
import onnx
import onnxruntime
import pytest

import octavo
from octavo.generators.generator import BatchingConfig
from octavo.ops.step import Sample
from octavo.quant.export.onnx import operators
from octavo.quant.export.pt2.verification import ExportMismatchError
from tests import tiny
from tests.support.exports import calibrate_one_layer, run_documented_example

pytestmark = pytest.mark.slow

FLOAT_CACHE = {"attention": {"format": "float"}}
DYNAMIC_RECIPE = {
    "linear": {"smoothing": 0.5, "hadamard": 64},
    "attention": {"scale": "token"},
    "layers": {"*intermediate*": {"weight_only": True}},
    "head": {},
}
ONE_LINEAR_RECIPE = FLOAT_CACHE | {"linear": {"format": "float"}, "layers": {"*intermediate*": {"format": "int8"}}}
LENGTHS = (1, 9, 4, 7, 12, 5, 3, 8)


def run_onnx_model(directory, samples):
    """Return the outputs by name, for one right-padded batch."""
    shape = (len(samples), max(len(sample.tokens) for sample in samples))
    inputs = {name: np.zeros(shape, np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}
    for row, sample in enumerate(samples):
        inputs["input_ids"][row, : len(sample.tokens)] = sample.tokens
        inputs["attention_mask"][row, : len(sample.tokens)] = 1
        inputs["token_type_ids"][row, sample.second_segment :] = 1
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))


@pytest.mark.parametrize(
    ("head", "recipe", "output_names"),
    [
        ("bert", "default", ["start_logits", "end_logits"]),
        ("sequence-classification", DYNAMIC_RECIPE, ["logits"]),
        ("sentence-embedding", ONE_LINEAR_RECIPE, ["sentence_embedding"]),
    ],
    ids=["span", "classes", "embedding"],
)
def test_onnx_model_matches_artifact(head, recipe, output_names, tmp_path):
    checkpoint = tiny.save_encoder(head, tmp_path / "float", num_hidden_layers=1)
    artifact = tmp_path / "artifact"
    octavo.calibrate(checkpoint, artifact, calibration="sample", calibration_samples=2, recipe=recipe)
    result = octavo.export(artifact, tmp_path / "bert-onnx", format="onnx")
    assert result["difference"] < 1e-4
    assert {"model.onnx", "config.json", "tokenizer.json"} <= set(result["files"])

    content = (tmp_path / "bert-onnx/model.onnx").read_bytes()
    assert octavo.__path__[0].encode() not in content
    model_proto = onnx.load_from_string(content)
    onnx.checker.check_model(model_proto, full_check=True)
    assert {node.domain for node in model_proto.graph.node} == {""}
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in model_proto.graph.node}

    samples = [Sample(tokens, len(tokens) // 2 + 1) for tokens in tiny.sample_prompts(*LENGTHS)]
    outputs = run_onnx_model(tmp_path / "bert-onnx", samples)
    assert list(outputs) == output_names
    engine = octavo.load(artifact, qlevel=2, device="cpu").create_engine(samples, None, BatchingConfig())
    errors = []
    for output in engine.stream(samples):
        actual = np.stack([tensor[output.key] for tensor in outputs.values()], axis=-1).flatten()
        expected = output.values.flatten()
        errors.append(np.linalg.norm(actual[: len(expected)] - expected) / np.linalg.norm(expected))
    assert np.median(errors) < 1e-4  # a 1-LSB difference affects only its own sample
    assert max(errors) < 0.05

    if head == "bert":
        variables = run_documented_example("bert-onnx", tmp_path)
        assert variables["start_logits"].shape == variables["inputs"]["input_ids"].shape


def test_check_fails_for_wrong_weight_scale(one_layer_artifacts, tmp_path, monkeypatch):
    apply_quantized_linear = operators.apply_quantized_linear

    def apply_wrong_linear(x, qweight, weight_scale, bias):
        return apply_quantized_linear(x, qweight, weight_scale * 1.01, bias)

    monkeypatch.setattr(operators, "apply_quantized_linear", apply_wrong_linear)
    with pytest.raises(ExportMismatchError, match="in ONNX Runtime differ from the artifact's"):
        octavo.export(one_layer_artifacts["bert"], tmp_path / "out", format="onnx")
    assert not list(tmp_path.iterdir())


def test_format_other_than_int8_raises_input_error(tmp_path):
    artifact = calibrate_one_layer("bert", tmp_path, FLOAT_CACHE | {"linear": {"format": "fp8"}})
    with pytest.raises(octavo.InputError, match="not the format fp8 of bert"):
        octavo.export(artifact, tmp_path / "out", format="onnx")
    assert not (tmp_path / "out").exists()
