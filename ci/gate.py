"""The project's regression gate: quantizes each model, and runs `octavo.gate` against the files in ci/baselines.

Usage: python -m ci.gate [CASE...] [--artifact DIR] [--update]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import octavo
from octavo.workflow.common.calibration_data import load_token_windows
from tests.support import real

BASELINE_DIRECTORY = Path(__file__).with_name("baselines")
TINY_GPTJ = Path(__file__).with_name("tiny_gptj")

# A case takes `quantize(float_model, **options)`, which returns the quantized model. It yields the name of each part,
# with that part's arguments of `octavo.gate`.


def iter_bert_parts(quantize):
    model = quantize(real.BERT, calibration="sample", calibration_samples=8)
    yield "sample", {"model": model, "data": "sample", "samples": 24}


def iter_bert_real_parts(quantize):
    if real.DATA.is_dir():
        yield "squad", {"model": quantize(real.BERT, calibration="sample"), "data": real.SQUAD, "samples": 100}


def iter_llama_parts(quantize):
    model = quantize(real.SMOLLM2, calibration="sample")
    yield "sample", {"model": model, "data": "sample", "max_new_tokens": 32}
    if real.DATA.is_dir():
        yield "wikitext", create_wikitext_arguments(model, window=512, count=2)


def iter_llama_real_parts(quantize):
    """The standard measure of docs/accuracy.md, a long context, and summaries of real articles."""
    if not real.DATA.is_dir():
        return
    calibration = real.load_standard_calibration()
    model = quantize(real.SMOLLM2, calibration=calibration)
    yield "wikitext", create_wikitext_arguments(model, window=512, count=12)
    yield "wikitext-long", create_wikitext_arguments(model, window=4096, count=1)
    yield "articles", {"model": model, "data": real.ARTICLES, "samples": 16, "kl": False}
    model = quantize(real.SMOLLM2, calibration=calibration, recipe="static")
    yield "wikitext-static", create_wikitext_arguments(model, window=512, count=12)


def iter_gptj_parts(quantize):
    for recipe in ("default", "static", "mlperf"):
        yield recipe, {"model": quantize(TINY_GPTJ, calibration="sample", recipe=recipe), "data": "sample"}


def create_wikitext_arguments(model, *, window, count):
    """The rows have no references, so only the KL divergence is gated."""
    windows = load_token_windows(model, real.WIKITEXT, window=window, count=count).windows
    return {"model": model, "data": [{"input_ids": tokens} for tokens in windows], "max_new_tokens": 2}


CASES = {
    "bert": iter_bert_parts,
    "bert_real": iter_bert_real_parts,
    "llama": iter_llama_parts,
    "llama_real": iter_llama_real_parts,
    "gptj": iter_gptj_parts,
}
DEFAULT_CASES = ["bert", "llama", "gptj"]  # those with stored baselines


def print_result(name, result):
    for metric_name, metric in result["metrics"].items():
        status = "ok  " if metric["passed"] else "FAIL"
        print(f"{status} {name} {metric_name} {metric['value']:.4g}, baseline {metric['baseline']:.4g}", flush=True)
    for regression in result["regressions"]:
        print(f"     {regression}", flush=True)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--artifact", type=Path, help="gate this artifact instead of a new one")
    parser.add_argument("--update", action="store_true", help="store the scores as the new baselines")
    options = parser.parse_args(arguments)
    unknown_cases = [case for case in options.cases if case not in CASES]
    if unknown_cases:
        parser.error(f"CASE must be one of: {', '.join(CASES)}; got {unknown_cases[0]!r}")
    return options


def main(arguments):
    options = parse_arguments(arguments)
    has_failed = False
    with tempfile.TemporaryDirectory() as artifact_root:

        def quantize(float_model, **calibration_options):
            if options.artifact:
                return octavo.load(options.artifact)
            directory = tempfile.mkdtemp(dir=artifact_root)
            octavo.calibrate(float_model, directory, **calibration_options)
            return octavo.load(directory)

        for case in options.cases:
            for part, gate_arguments in CASES[case](quantize):
                baseline = BASELINE_DIRECTORY / f"{case}-{part}.json"
                result = octavo.gate(baseline=baseline, update=options.update, **gate_arguments)
                print_result(f"{case}/{part}", result)
                has_failed |= not result["passed"]
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
