"""The speed benchmark command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import octavo
from octavo import defaults
from octavo.cli import options, output
from octavo.cli.app import register_command
from octavo.cli.output import Result

PANEL = "Evaluate"


@register_command(PANEL, output.print_benchmarks)
def bench(
    workloads: Annotated[list[str], Argument(help="Such as bert-large, llama-8b, cross-entropy or smollm2-cpu.")],
    duration: Annotated[
        float, Option(help="Minimum duration of each run, in seconds.")
    ] = defaults.BENCH_DURATION_SECONDS,
    repeats: Annotated[int, Option(help="Number of runs; the result is their median.")] = defaults.BENCH_REPEATS,
    peers: Annotated[bool, Option(help="Measure the baselines too.")] = True,
    peer_dtype: Annotated[str | None, Option(help="Dtype of the transformers baseline. Default: the fastest.")] = None,
    out: Annotated[Path | None, Option(help="A JSON file for the results.")] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
) -> Result:
    """Measure throughput beside baseline implementations, on random weights of real shapes."""
    return octavo.bench(
        workloads=workloads,
        duration=duration,
        repeats=repeats,
        peers=peers,
        peer_dtype=peer_dtype,
        out=out,
        overwrite=overwrite,
        device=device,
    )
