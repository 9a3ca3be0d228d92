import pytest

from octavo.mlperf.submission.documentation import SubmittedModel
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.qparams import QParams
from octavo.quant.recipe import AttentionScheme, LinearScheme

TRANSFORMED = QParams(
    linears={"a": LinearScheme(smoothing=0.5, rounding="gptq"), "b": LinearScheme(format="fp8", hadamard=16)},
    attentions={"c": AttentionScheme()},
    rotation=True,
)


@pytest.mark.parametrize(
    ("qparams", "qlevel", "expected_types", "expected_transformations"),
    [
        (None, None, "float32", "none"),
        (QParams(linears={"a": LinearScheme(weight_only=True)}), 4, "int8", "weight quantization"),
        (TRANSFORMED, 1, "float32", "smoothing, Hadamard rotation, residual rotation"),
        (
            TRANSFORMED,
            4,
            "fp8, int8",
            "weight quantization, GPTQ, activation quantization, attention quantization, "
            "smoothing, Hadamard rotation, residual rotation",
        ),
    ],
)
def test_measurements_describe_what_ran(qparams, qlevel, expected_types, expected_transformations):
    model = SubmittedModel(
        info={"qlevel": qlevel, "provenance": {"model": "tiny"}},
        artifact=None if qparams is None else Artifact({}, qparams, {}, {}),
        dtype="float32",
        fingerprint="0",
    )
    assert model.create_measurements() == {
        "input_data_types": "int32",
        "weight_data_types": expected_types,
        "weight_transformations": expected_transformations,
        "retraining": "No",
        "starting_weights_filename": "tiny",
    }
