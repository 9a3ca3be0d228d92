"""The export formats, and which of them can represent an artifact."""

from octavo.quant.export.compressed_tensors import compatibility as compressed_tensors
from octavo.quant.export.onnx import compatibility as onnx
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams

EXPORT_FORMATS = ("pt2", "compressed-tensors", "onnx")


def list_export_formats(qparams: QParams, traced: TracedModel) -> list[str]:
    """List the formats that `export` accepts for `qparams`. Only their schemes are needed, not their tensors."""
    export_formats = ["pt2"]
    if not any(compressed_tensors.find_unsupported_features(qparams, traced)):
        export_formats.append("compressed-tensors")
    if not any(onnx.find_unsupported_features(qparams, traced)):
        export_formats.append("onnx")
    return export_formats
