"""The sections that `run` adds to the HTML report."""

from octavo.workflow.common.html_report import render_report

INSPECTION = {
    "bytes": 10**6,
    "bits": 8.1,
    "kl": None,
    "layers": [{"name": "lm_head", "format": "int8", "bytes": 10**6, "kl": None, "error": None, "clipped": None}],
    "recipe": {},
    "warnings": [],
}
FIDELITY = {
    "kl": 0.0042,
    "kl_interval": [0.0031, 0.0057],
    "top1_agreement": 0.96,
    "top1_interval": None,
    "samples": 20,
    "predictions": 900,
}
THROUGHPUT = {"samples_per_second": 2.0, "tokens_per_second": None}
SPEED = {"speedup": 1.5, "float": THROUGHPUT, "quantized": THROUGHPUT}
RUN = {
    "fidelity": FIDELITY | {"bfloat16": None, "max_kl": 0.004},
    "size": {"bytes": 10**6, "float_bytes": 2 * 10**6, "ratio": 0.5},
    "examples": [{"prompt": "<i>prompt</i>", "reference": "<b>reference</b>", "float": "a", "quantized": "b", "kl": 1}],
    "benchmark": "llama3.1-8b",
    "samples": 20,
    "data": "articles.jsonl",
    "template": "llama3.1-8b",
    "verdict": "inconclusive",
    "verdict_reasons": ["rougeLsum was not computed"],
    "tiers": {"99": "inconclusive"},
    "float": {"rouge1": 40.0, "rouge2": 0.0},
    "quantized": {"rouge1": 39.0, "rouge2": 0.0},
    "recovery": {"rouge1": 0.975, "rouge2": None},
    "intervals": {"rouge1": [0.95, 1.0], "rouge2": None},
    "performance": {"scenario": "Offline", "samples_per_second": 2.0, "valid": False, "against_float": SPEED},
}


def test_run_report_states_verdict_reasons_data_and_undefined_recovery():
    html = render_report("model", INSPECTION, RUN)
    assert "rougeLsum was not computed" in html
    assert "Evaluation data: articles.jsonl (template: llama3.1-8b)" in html
    assert "97.50%" in html
    assert "95.0% to 100.0%" in html
    assert html.count("n/a") == 2
    assert "The LoadGen run is invalid." in html
    assert "(0.0031 to 0.0057)" in html
    assert 'at most 0.004: <span class="fail">' in html
    assert "&lt;i&gt;prompt" in html
    assert "&lt;b&gt;reference" in html
