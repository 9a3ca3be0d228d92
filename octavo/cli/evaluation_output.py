"""Printing the results of `run`, `compare` and `gate` for a terminal."""

from collections.abc import Sequence

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from octavo.cli.output import Result, format_execution, format_value, print_notes, print_plain

MAX_PRINTED_SAMPLES = 3
MAX_PRINTED_CHARACTERS = 220
_FIDELITY_HEADINGS = ("KL", "top-1", "MB", "samples/s", "speed")


def print_run(result: Result) -> None:
    performance = result["performance"]
    speed = performance["against_float"]
    print_plain(f"{result['benchmark']}, {result['samples']:,} samples: {format_execution(result)}")
    table = _create_fidelity_table(result["size"]["float_bytes"], speed["float"], result["fidelity"]["bfloat16"])
    costs = _format_costs(result["size"]["bytes"], speed["quantized"], speed["speedup"])
    table.add_row("quantized", *_format_fidelity(result["fidelity"]), *costs)
    print_plain(table)
    for example in result["examples"][:MAX_PRINTED_SAMPLES]:
        texts = {name: example[name] for name in ("prompt", "float", "quantized")}
        _print_sample(f"sample {example['index']}, KL {example['kl']:.2g}", texts)
    print_plain(_create_verdict_table(result))
    notes = {
        "verdict": result["verdict"],
        "reasons": result["verdict_reasons"],
        "fidelity": _describe_fidelity(result["fidelity"]),
        "data": f"{result['data']} (template: {result['template']})",
        "calibration": f"{result['calibration']['calibration']} (template: {result['calibration']['template']})",
        "notice": result["calibration_notice"],
        "warnings": [*result["calibration"]["warnings"], *result["warnings"]],
        "not an official run": performance["not_official_because"],
        "report": result["report"],
    }
    print_notes(notes)


def print_comparison(result: Result) -> None:
    print_plain(f"{result['benchmark']}, {result['samples']:,} samples on {result['device']}")
    table = _create_fidelity_table(result["float"]["bytes"], result["float"], result["float"]["bfloat16"])
    for row in result["results"]:
        label = format_value(row["recipe"]) + ("\n(simulated)" if row["kernels"] == "simulated" else "")
        table.add_row(label, *_format_fidelity(row), *_format_costs(row["bytes"], row, row["speedup"]))
    print_plain(table)
    notes = {
        "fidelity": _describe_fidelity(result["results"][0]),
        "speed": f"measured on outputs of up to {result['timed_tokens']} tokens" if result["timed_tokens"] else None,
        "data": f"{result['data']} (template: {result['template']})",
        "calibration": f"{result['calibration']} (template: {result['calibration_template']})",
        "notice": result["calibration_notice"],
        "warnings for": {row["recipe"]: row["warnings"] for row in result["results"]},
        "report": result["report"],
    }
    print_notes(notes)


def print_gate(result: Result) -> None:
    print_plain(f"{result['benchmark']}, {result['samples']:,} samples: {format_execution(result)}")
    table = _create_table("baseline", "value", "change", "tolerance", "p-value", "")
    for name, metric in result["metrics"].items():
        table.add_row(
            format_value(name),
            f"{metric['baseline']:.4g}",
            f"{metric['value']:.4g}",
            "" if metric["change"] is None else f"{metric['change']:+.1%}",
            f"{metric['tolerance']:.1%}",
            "" if metric["p_value"] is None else f"{metric['p_value']:.2g}",
            "pass" if metric["passed"] else "fail",
        )
    print_plain(table)
    for sample in result["changed_samples"][:MAX_PRINTED_SAMPLES]:
        changes = [f"{name} {sample['baseline'][name]:.3g} -> {value:.3g}" for name, value in sample["metrics"].items()]
        _print_sample(
            f"sample {sample['index']}: {', '.join(changes)}", {name: sample[name] for name in ("prompt", "output")}
        )
    changed_count = sum(sample["output_changed"] for sample in result["changed_samples"])
    print_notes({"changed outputs": changed_count, "warnings": result["warnings"]})
    for regression in result["regressions"]:
        print(format_value(regression))
    outcome = "pass" if result["passed"] else "fail"
    print("the baseline is updated" if result["updated"] else f"gate: {outcome}")


def _create_table(*headings: str) -> Table:
    number_columns = [Column(heading, justify="right", overflow="fold") for heading in headings]
    return Table(Column(overflow="fold"), *number_columns, box=SIMPLE_HEAD, pad_edge=False)


def _create_fidelity_table(float_bytes: int, float_throughput: Result, bfloat16: Result | None) -> Table:
    """Create a table with the rows of the float model and of bfloat16."""
    table = _create_table(*_FIDELITY_HEADINGS)
    table.add_row("float", "", "", *_format_costs(float_bytes, float_throughput, speedup=1))
    if bfloat16:
        table.add_row("bfloat16", *_format_fidelity(bfloat16))
    return table


def _create_verdict_table(result: Result) -> Table:
    table = _create_table("float", "quantized", "recovery", "interval")
    for name, recovery in result["recovery"].items():
        table.add_row(
            name,
            format_value(result["float"][name]),
            format_value(result["quantized"][name]),
            "" if recovery is None else f"{recovery:.2%}",
            _format_interval(result["intervals"][name], ".1%"),
        )
    table.add_section()
    performance = result["performance"]
    validity = "" if performance["valid"] else "invalid run"
    for name, unit in (("samples_per_second", "samples/s"), ("tokens_per_second", "tokens/s")):
        if name in performance:
            table.add_row(f"LoadGen {unit}", "", format_value(performance[name]), "", validity)
    table.add_section()
    max_kl = result["fidelity"]["max_kl"]
    if max_kl is not None:
        table.add_row(f"KL at most {max_kl:g}", "", "fail" if result["fidelity"]["kl"] > max_kl else "pass")
    for tier, verdict in result["tiers"].items():
        table.add_row(f"recovery of {tier} %", "", verdict)
    for tier, verdict in (result["mlperf_targets"] or {}).items():
        table.add_row(f"MLPerf {tier} % target", "", verdict)
    return table


def _format_fidelity(fidelity: Result) -> list[str]:
    return [
        f"{fidelity['kl']:.3g}\n{_format_interval(fidelity['kl_interval'], '.2g')}".strip(),
        f"{fidelity['top1_agreement']:.1%}\n{_format_interval(fidelity['top1_interval'], '.1%')}".strip(),
    ]


def _format_costs(size_bytes: int, throughput: Result, speedup: float) -> list[str]:
    return [f"{size_bytes / 1e6:,.1f}", f"{throughput['samples_per_second']:,.2f}", f"{speedup:.2f}x"]


def _format_interval(interval: Sequence[float] | None, format_spec: str) -> str:
    return " to ".join(format(end, format_spec) for end in interval or ())


def _describe_fidelity(fidelity: Result) -> str:
    return (
        f"KL divergence from the float model and top-1 agreement with it, over {fidelity['predictions']:,} "
        f"predictions in {fidelity['samples']:,} samples, with 95 % intervals"
    )


def _print_sample(heading: str, texts: Result) -> None:
    print(format_value(heading))
    for name, text in texts.items():
        # One line each, so that no line starts with a user's text, which a CI runner may read as a command.
        line = format_value(" ".join(text.split()))
        if len(line) > MAX_PRINTED_CHARACTERS:
            line = line[:MAX_PRINTED_CHARACTERS] + "..."
        print(f"  {name + ':':<11}{line}")
    print()
