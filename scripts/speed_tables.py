"""Regenerate the tables of docs/performance.md from the `octavo bench` results in docs/figures.

Usage: python -m scripts.speed_tables
"""

import json
import re
from pathlib import Path

from octavo.perf import profiler
from octavo.perf.workloads import CROSS_ENTROPY, WORKLOADS

PAGE = Path(__file__).parent.parent / "docs/performance.md"
RESULTS_DIRECTORY = PAGE.with_name("figures")
MAIN_WORKLOADS = ("bert-large", "gptj-6b", "llama-8b", "llama-8b-server", "llama-8b-single", "llama-70b")
MLPERF_RECORDS = {"bert-large": 9110, "gptj-6b": 36.1, "llama-8b": 5777, "llama-8b-server": 5104, "llama-70b": 4415}
CATEGORY_LABELS = {
    profiler.GEMM: "GEMM",
    profiler.ATTENTION: "attention",
    profiler.NORM_AND_QUANTIZATION: "norm and quantization",
    profiler.OTHER: "other",
    profiler.IDLE: "idle",
}


def format_number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe_throughput(result):
    """Return the columns that every throughput table starts with."""
    baseline = result["peers"].get("transformers")
    return {
        "workload": f"`{result['workload']}`",
        "unit": result["unit"],
        "Octavo": format_number(result["octavo"]),
        "transformers": format_number(baseline),
        "speedup": "" if baseline is None else f"{result['octavo'] / baseline:.1f}",
    }


def get_gpu_name(result):
    return result["device"].split()[1]  # "NVIDIA H100 80GB HBM3" -> "H100"


def build_main_rows(results):
    for name in MAIN_WORKLOADS:
        record = format_number(MLPERF_RECORDS.get(name))
        yield describe_throughput(results[name]) | {"GPU": get_gpu_name(results[name]), "MLPerf record": record}


def build_untuned_rows(results):
    for name, workload in WORKLOADS.items():
        if name in results and name not in MAIN_WORKLOADS and workload.device_type == "cuda":
            yield describe_throughput(results[name]) | {"GPU": get_gpu_name(results[name])}


def build_kernel_rows(results):
    for name in MAIN_WORKLOADS:
        result = results[name]
        if get_gpu_name(result) != "H100":  # the roofline uses an H100's rates
            continue
        total_ms = 1000 / result["loadgen"]["samples_per_second"]
        row = {"workload": f"`{name}`", "total": format_number(total_ms)}
        for category, label in CATEGORY_LABELS.items():
            row[label] = format_number(round(total_ms * result["kernel_shares"].get(category, 0), 3))
            if category in result["floor_ms"]:
                row[f"{label} roofline"] = format_number(result["floor_ms"][category])
        yield row


def build_resource_rows(results):
    for name in MAIN_WORKLOADS:
        yield {
            "workload": f"`{name}`",
            "start-up, s": f"{results[name]['start_up_seconds']:.1f}",
            "peak memory, GB": f"{results[name]['peak_memory_gb']:.0f}",
        }


def build_cross_entropy_rows(results):
    for name, result in results[CROSS_ENTROPY]["forms"].items():
        yield {
            "implementation": name.replace("octavo", "Octavo"),
            "forward, ms": f"{result['forward_ms']:.1f}",
            "forward, MB": f"{result['forward_mb']:,.0f}",
            "with backward, ms": f"{result['both_ms']:.1f}",
            "with backward, MB": f"{result['both_mb']:,.0f}",
        }


def build_cpu_rows(results):
    for name, workload in WORKLOADS.items():
        if name in results and workload.device_type == "cpu":
            yield describe_throughput(results[name]) | {
                "OpenVINO INT8": format_number(results[name]["peers"].get("OpenVINO INT8")),
                "start-up, s": f"{results[name]['start_up_seconds']:.0f}",
            }


ROW_BUILDERS = {
    "main": build_main_rows,
    "untuned": build_untuned_rows,
    "kernels": build_kernel_rows,
    "resources": build_resource_rows,
    "cross_entropy": build_cross_entropy_rows,
    "cpu": build_cpu_rows,
}


def format_table(rows):
    header = list(rows[0])
    lines = [header, ["---"] * len(header), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def read_results():
    """Return each workload's result. A workload appears in one file."""
    reports = [json.loads(path.read_text()) for path in sorted(RESULTS_DIRECTORY.glob("*.json"))]
    return {result["workload"]: result for report in reports for result in report["results"]}


def update_tables(page):
    """Return `page` with the table after each `<!-- table: NAME -->` marker regenerated."""
    results = read_results()
    for name, build_rows in ROW_BUILDERS.items():
        marker = f"<!-- table: {name} -->\n\n"
        page = re.sub(rf"{marker}(\|.*\n)*", marker + format_table(list(build_rows(results))), page)
    return page


if __name__ == "__main__":
    PAGE.write_text(update_tables(PAGE.read_text()))
