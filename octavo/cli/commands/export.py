"""Commands that hand a quantized graph to other tools."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import octavo
from octavo import defaults
from octavo.cli import options
from octavo.cli.app import register_command
from octavo.cli.output import Result

PANEL = "Export"


@register_command(PANEL)
def export(
    artifact: options.Artifact,
    out: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    format: Annotated[str, Option(help="pt2, compressed-tensors or onnx.")] = defaults.EXPORT_FORMAT,
    qlevel: options.Qlevel = None,
    cache: options.Cache = defaults.CACHE,
    tokens: Annotated[
        int | None, Option(help=f"Qlevels 1 to 3: prefill length. Default: {defaults.EXPORT_PREFILL_TOKENS}.")
    ] = None,
    sequences: Annotated[
        int | None, Option(help=f"Qlevels 1 to 3: decode batch size. Default: {defaults.EXPORT_SEQUENCES}.")
    ] = None,
    context: Annotated[
        int | None, Option(help=f"Qlevels 1 to 3: context length. Default: {defaults.EXPORT_CONTEXT}.")
    ] = None,
    dtype: options.Dtype = None,
    kv_format: options.KvFormat = None,
    kv_scales: Annotated[
        str | None, Option(help="compressed-tensors: FP8 KV-cache scales per tensor (the default) or per head.")
    ] = None,
) -> Result:
    """Export an artifact as torch.export programs, a compressed-tensors checkpoint or an ONNX model."""
    return octavo.export(
        artifact=artifact,
        out=out,
        overwrite=overwrite,
        format=format,
        qlevel=qlevel,
        cache=cache,
        tokens=tokens,
        sequences=sequences,
        context=context,
        dtype=dtype,
        kv_format=kv_format,
        kv_scales=kv_scales,
    )


@register_command(PANEL)
def dump(
    artifact: options.Artifact,
    prompt: Annotated[str, Argument(help="A prompt of up to 512 tokens.")],
    question: Annotated[str | None, Option(help="Encoders: the question, with the prompt as its context.")] = None,
    pair: Annotated[str | None, Option(help="Sequence classifiers: the text that follows the prompt.")] = None,
    out: Annotated[Path | None, Option(help="The safetensors file to write.")] = None,
    overwrite: options.Overwrite = False,
    against: Annotated[Path | None, Option(help="A safetensors file of your outputs, by label or node name.")] = None,
    tolerance: Annotated[float, Option(help="Maximum relative error of a tensor.")] = defaults.DUMP_TOLERANCE,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
) -> Result:
    """Write every operator's output, or find the first that differs from yours. Exits 1 if one does."""
    return octavo.dump(
        artifact=artifact,
        prompt=prompt,
        question=question,
        pair=pair,
        out=out,
        overwrite=overwrite,
        against=against,
        tolerance=tolerance,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
    )
