"""Tests whether a SmolLM2 artifact is biased against ending a summary, with bfloat16 as a control.

The float32 model summarizes the shortest CNN/DailyMail articles, which are the cheapest, and each model is then
teacher-forced on those summaries. OCTAVO_DATA must name the public data directory.

Usage: python -m scripts.compare_eos ARTIFACT [--articles N]
"""

import argparse
import json

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import octavo
from octavo.generators.prompt_logits import ScoredSequence
from octavo.mlperf.tasks.cnn_dailymail import LLAMA_TEMPLATE, LlamaSummarizationTask
from tests.support import real

MIN_EOS_PROBABILITY = 0.01  # in float32; at other positions, a small bias cannot change the output
CONFIDENCE_LEVEL = 0.95


class UpcastLinear(TorchFunctionMode):
    """Runs each GEMM in float32 and rounds its output, as bfloat16 hardware does. Fast on CPUs that have none."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not F.linear:
            return function(*args, **kwargs)
        operands = dict(zip(("input", "weight", "bias"), args)) | kwargs
        upcast_operands = {name: tensor.float() for name, tensor in operands.items() if tensor is not None}
        return F.linear(**upcast_operands).to(operands["input"].dtype)


def generate_summaries(model, article_count):
    """Return each prompt with its greedy summary, which includes the EOS token unless it reached the length limit."""
    articles = sorted((row["input"] for row in json.loads(real.ARTICLES.read_text())), key=len)[:article_count]
    prompts = [model.tokenize(LLAMA_TEMPLATE.format(input=article)) for article in articles]
    decoding = LlamaSummarizationTask.decoding
    result = model.generate(prompts, max_new_tokens=decoding.max_new_tokens, min_new_tokens=decoding.min_new_tokens)
    return [
        ScoredSequence(prompt + output["tokens"], start=len(prompt))
        for prompt, output in zip(prompts, result["outputs"])
    ]


def compute_eos_statistics(model, sequence):
    """Return EOS's log-probability and its margin over the best other token, from the second summary token on."""
    (eos_id,) = model.checkpoint.stop_ids
    logprobs = torch.cat([chunk.logits for chunk in model.iter_logits([sequence])])[1:].float().log_softmax(1)
    eos_logprob = logprobs[:, eos_id].clone()
    logprobs[:, eos_id] = -torch.inf
    return eos_logprob.numpy(), (eos_logprob - logprobs.amax(1)).numpy()


def format_mean(differences):
    """Format the mean of one difference per summary, with its t interval."""
    interval = scipy.stats.ttest_1samp(differences, 0).confidence_interval(CONFIDENCE_LEVEL)
    return f"{np.mean(differences):+.3f} ({interval.low:+.3f} to {interval.high:+.3f})"


def format_row(name, statistics, reference_statistics):
    logprob_differences = []
    margin_differences = []
    missed_stop_count = 0
    early_stop_count = 0
    for (logprob, margin), (reference_logprob, reference_margin) in zip(statistics, reference_statistics):
        missed_stop_count += np.count_nonzero((reference_margin > 0) & (margin <= 0))
        early_stop_count += np.count_nonzero((reference_margin <= 0) & (margin > 0))
        may_stop = np.exp(reference_logprob) >= MIN_EOS_PROBABILITY
        if may_stop.any():
            logprob_differences.append((logprob - reference_logprob)[may_stop].mean())
            margin_differences.append((margin - reference_margin)[may_stop].mean())
    cells = [name, format_mean(logprob_differences), format_mean(margin_differences)]
    return f"| {' | '.join(cells)} | {missed_stop_count} | {early_stop_count} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("--articles", type=int, default=32)
    arguments = parser.parse_args()

    float_model = octavo.load(real.SMOLLM2, dtype="float32", compile=False)
    sequences = generate_summaries(float_model, arguments.articles)
    reference = [compute_eos_statistics(float_model, sequence) for sequence in sequences]
    logprobs = np.concatenate([logprob for logprob, _ in reference])
    margins = np.concatenate([margin for _, margin in reference])
    candidate_count = np.count_nonzero(np.exp(logprobs) >= MIN_EOS_PROBABILITY)
    print(f"{len(logprobs)} positions, {candidate_count} where EOS is likely, {np.count_nonzero(margins > 0)} stops")
    print("| model | EOS log-probability | EOS margin | missed stops | early stops |")

    artifact = octavo.load(arguments.artifact, compile=False)
    statistics = [compute_eos_statistics(artifact, sequence) for sequence in sequences]
    print(format_row("artifact", statistics, reference), flush=True)

    control = octavo.load(real.SMOLLM2, dtype="bfloat16", compile=False)
    with UpcastLinear():
        statistics = [compute_eos_statistics(control, sequence) for sequence in sequences]
    print(format_row("bfloat16", statistics, reference))


if __name__ == "__main__":
    main()
