"""What `gate` measures for each row: the task scores, and the KL divergence from the float model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from octavo.data import Row
from octavo.errors import InputError
from octavo.generators.prompt_logits import ScoredSequence
from octavo.language.provenance import find_float_checkpoint, get_recorded_revision
from octavo.mlperf.metrics.rouge import SENTENCE_METRICS
from octavo.mlperf.metrics.scores import Scores
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.utils.hashing import hash_value
from octavo.workflow.common.baseline import KL, SampleRecord
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.divergence import compare_decoder, compare_encoder, iter_reference_heads, parse_logits
from octavo.workflow.common.examples import get_reference_text
from octavo.workflow.common.fidelity_statistics import SampleFidelity

# A length is no score, and the sentence metrics need NLTK data that another machine may lack.
UNGATED_METRICS = (*SENTENCE_METRICS, "tokens_per_sample")
# At temperature 1, the few near ties would make up most of an encoder's KL divergence.
ENCODER_TEMPERATURE = 4.0
HASH_LENGTH = 12
SIGNIFICANT_DIGITS = 5
MARGIN_DECIMALS = 2


def load_reference_model(model: Model, against: Any) -> Model | None:
    """Load `against`, or the float model that `model` was calibrated from. A float `model` has none by default."""
    provenance = model.artifact.provenance if model.artifact else {}
    if against is None and model.artifact is None:
        return None
    if against is None:
        try:
            checkpoint = find_float_checkpoint(provenance, model.checkpoint.name)
        except InputError as error:
            raise InputError(f"{error}; the KL divergence needs --against MODEL, and --no-kl omits it") from error
        return Model.from_checkpoint(checkpoint, device=model.device, dtype=model.dtype)

    reference = against
    if not isinstance(against, Model):
        revision = get_recorded_revision(provenance, against)
        reference = load(against, device=model.device, dtype=model.dtype, revision=revision)
    name = reference.checkpoint.name
    if reference.is_quantized:
        raise InputError(f"--against must be a float model, and {name} is quantized")
    if reference.checkpoint.parameter_shapes != model.checkpoint.parameter_shapes:
        raise InputError(f"{name} and {model.checkpoint.name} have different architectures")
    if "weights_hash" in provenance and not reference.checkpoint.matches_provenance(provenance):
        raise InputError(f"{name} does not have the float weights that {model.checkpoint.name} was calibrated from")
    return reference


def hash_row(row: Row) -> str:
    return hash_value({name: value for name, value in row.items() if value is not None})[:HASH_LENGTH]


def measure_samples(job: BenchmarkJob, reference_model: Model | None) -> tuple[list[SampleRecord], Scores]:
    """Return a record for each row, and the scores with the output texts."""
    responses = replace(job).generate_responses()  # the copy frees its KV cache before the float model loads
    scores = job.score_responses(responses)
    margins = _list_margins(job, responses)
    fidelities = None if reference_model is None else _measure_fidelities(job, reference_model, responses, scores)
    unlabelled_indices = set(scores.unlabelled_indices)
    records = []
    for index, row in enumerate(job.task.rows):
        metrics = {KL: fidelities[index].kl} if fidelities else {}
        metrics |= {name: values[index] for name, values in scores.per_sample.items() if name not in UNGATED_METRICS}
        output_text = "".join(scores.predictions[index].split())  # sentence splitting changes only whitespace
        records.append(
            SampleRecord(
                input=hash_row(row),
                output=hash_value(output_text)[:HASH_LENGTH],
                metrics={name: _round_value(value) for name, value in metrics.items()},
                predictions=fidelities[index].prediction_count if fidelities else 1,
                margin=round(margins[index], MARGIN_DECIMALS),
                labelled=index not in unlabelled_indices,
            )
        )
    return records, scores


def _measure_fidelities(
    job: BenchmarkJob, reference_model: Model, responses: Sequence[bytes], scores: Scores
) -> list[SampleFidelity]:
    if job.decoding is None:
        float_responses = replace(job, model=reference_model).generate_responses()
        return compare_encoder(job, responses, float_responses, ENCODER_TEMPERATURE)
    # The float model's own outputs can differ between devices, so the pairs are on text that the data determines.
    sequences = []
    for index, sample in enumerate(job.task.samples):
        text = get_reference_text(scores, index) or ""
        reference_tokens = job.task.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        # Only the distribution for the last token is compared, so any id serves.
        tokens = [*sample.tokens, *reference_tokens[: job.decoding.max_new_tokens - 1], 0]
        sequences.append(ScoredSequence(tokens))
    return compare_decoder(job.model, sequences, iter_reference_heads(reference_model, sequences))


def _list_margins(job: BenchmarkJob, responses: Sequence[bytes]) -> list[float]:
    """Return each row's smallest difference between the two largest logits, or 0 if the responses are not logits."""
    if job.task.output_type not in ("span", "classes"):
        return [0.0] * len(job.task.rows)
    margins = []
    for response in responses:
        top_logits = parse_logits(job, response).topk(2).values
        margins.append(float((top_logits[:, 0] - top_logits[:, 1]).min().nan_to_num(nan=0, posinf=0)))
    return list(map(min, job.task.group_by_row(margins)))


def _round_value(value: float) -> float:
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")
