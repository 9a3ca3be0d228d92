"""Printing a command's result for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console, RenderableType
from rich.table import Column, Table

from octavo.utils.logging import replace_control_characters

Result = Mapping[str, Any]


def print_fields(result: Result) -> None:
    """Print every field that has a value, one per row."""
    table = Table(Column(), Column(overflow="fold"), show_header=False)
    for name, value in _flatten_fields(result):
        table.add_row(name, value)
    print_plain(table)


def print_completions(result: Result) -> None:
    print("\n\n".join(format_value(output["text"]) for output in result["outputs"]))
    Console(stderr=True).print(format_execution(result), style="dim", markup=False, highlight=False)


def print_layers(result: Result) -> None:
    number_columns = [Column(heading, justify="right", no_wrap=True) for heading in ("MB", "error", "KL")]
    table = Table(
        Column("layer", overflow="fold"),
        "format",
        *number_columns,
        box=SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for layer in result["layers"]:
        is_measured = layer["kl"] is not None
        table.add_row(
            format_value(layer["name"]),
            layer["format"],
            f"{layer['bytes'] / 1e6:.2f}",
            f"{layer['error']:.2%}" if is_measured else "",
            f"{layer['kl']:.1e}" if is_measured else "",
        )
    print_plain(table)
    print_plain(format_execution(result))
    print_notes({name: result[name] for name in ("bytes", "bits", "kl", "data", "template", "warnings", "report")})


def print_benchmarks(result: Result) -> None:
    title = f"random weights on {result['device']}; float baselines in {result['peer_dtype']}"
    table = Table("workload", "unit", "Octavo", "range", "baselines", title=title)
    for row in result["results"]:
        baselines = ", ".join(f"{name} {format_value(value)}" for name, value in row["peers"].items())
        run_range = f"{format_value(min(row['runs']))} to {format_value(max(row['runs']))}"
        table.add_row(
            row["workload"],
            row["unit"],
            format_value(row["octavo"]),
            run_range if row["valid"] else "invalid run",
            baselines,
        )
    print_plain(table)


def print_notes(notes: Result) -> None:
    for name, value in _flatten_fields(notes):
        print(f"{name}: {value}")


def print_plain(renderable: RenderableType) -> None:
    """Print without interpreting markup or emoji codes, which users' and models' text may contain."""
    Console(markup=False, emoji=False, highlight=False).print(renderable)


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) or (isinstance(value, float) and value >= 1000):
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list | tuple):
        return "; ".join(map(format_value, value))
    return replace_control_characters(str(value))


def format_execution(result: Result) -> str:
    if result["qlevel"] is None:
        return f"float on {result['device']}"
    return f"qlevel {result['qlevel']} on {result['device']}, {result['kernels']} kernels"


def _flatten_fields(result: Result, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield from _flatten_fields(value, f"{prefix}{name} ")
        elif value is not None and value != []:
            yield format_value(f"{prefix}{name}"), format_value(value)
