"""Which artifacts an ONNX model can represent."""

import importlib.util
from collections.abc import Iterator

from octavo.errors import InputError
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recipe import AttentionScheme, LinearScheme

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
MAX_ARTIFACT_BYTES = 2_000_000_000  # a protobuf message holds less than 2 GiB


def require_exportable(artifact: Artifact, traced: TracedModel) -> None:
    """Raise `InputError` for an artifact that the ONNX export does not support, or for a missing package."""
    feature = next(find_unsupported_features(artifact.qparams, traced), None)
    if feature is not None:
        raise InputError(f"the ONNX export supports only INT8 encoders, not {feature}; use --format pt2")
    if artifact.nbytes > MAX_ARTIFACT_BYTES:
        raise InputError(f"the artifact has {artifact.nbytes:,} bytes, and ONNX's limit is {MAX_ARTIFACT_BYTES:,}")
    for package in REQUIRED_PACKAGES:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"--format onnx needs the package {package}: pip install 'octavo[onnx]'")


def find_unsupported_features(qparams: QParams, traced: TracedModel) -> Iterator[str]:
    """Describe each feature that prevents the export. `qparams` need not have tensors."""
    if traced.is_causal:
        yield "a decoder"
    schemes: dict[str, LinearScheme | AttentionScheme] = {**qparams.linears, **qparams.attentions}
    for name, scheme in schemes.items():
        if scheme.format != "int8":
            yield f"the format {scheme.format} of {name}"
