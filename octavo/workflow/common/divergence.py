"""The divergence of a model's output distributions from the float model's, for each sample."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.generators.prompt_logits import ScoredSequence
from octavo.ops.head import Head
from octavo.ops.loss import kl_divergence
from octavo.runtime.model import Model
from octavo.utils.logging import track_progress
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.fidelity_statistics import SampleFidelity, sum_fidelities

NON_FINITE_KL = 1000.0  # replaces NaN, which exceeds no limit


def iter_reference_heads(float_model: Model, sequences: Iterable[ScoredSequence]) -> Iterator[Head]:
    """Yield a float decoder's predictions for each sequence as hidden states, which are far smaller than logits."""
    for sequence in sequences:
        chunks = list(float_model.iter_heads(sequence.tokens[:-1]))
        hidden_states = torch.cat([chunk.hidden for chunk in chunks])
        yield chunks[0]._replace(hidden=hidden_states[sequence.start - 1 :].clone())


@torch.inference_mode()
def compare_decoder(
    model: Model, sequences: Sequence[ScoredSequence], reference_heads: Iterable[Head]
) -> list[SampleFidelity]:
    """Teacher-force each sequence through the graph that the model's engines run."""
    fidelities = []
    for sequence, reference in zip(track_progress(sequences, "teacher forcing"), reference_heads):
        chunk_fidelities = []
        for chunk in model.iter_logits([sequence]):
            first_row = chunk.start - sequence.start
            reference_logits = reference.select_rows(slice(first_row, first_row + len(chunk.logits))).compute_logits()
            chunk_fidelities.append(_compare_logits(chunk.logits, reference_logits.to(model.device)))
        fidelities.append(sum_fidelities(chunk_fidelities))
    return fidelities


def compare_encoder(
    job: BenchmarkJob, responses: Sequence[bytes], float_responses: Sequence[bytes], temperature: float = 1.0
) -> list[SampleFidelity]:
    """Compare the responses to the first samples of `job` with the float model's. Returns one entry per row."""
    if job.task.output_type == "embedding":
        samples = _compare_embeddings(_parse_embeddings(responses), _parse_embeddings(float_responses))
    else:
        samples = [
            _compare_logits(parse_logits(job, response) / temperature, parse_logits(job, reference) / temperature)
            for response, reference in zip(responses, float_responses)
        ]
    rows = itertools.groupby(range(len(samples)), key=job.task.row_indices.__getitem__)
    return [sum_fidelities([samples[index] for index in indices]) for _, indices in rows]


def parse_logits(job: BenchmarkJob, response: bytes) -> Tensor:
    """Return an encoder's response as float32 [num_predictions, num_classes]."""
    values = _parse_floats(response)
    if job.task.output_type == "span":
        return values.view(-1, 2).T  # the answer's start and its end, each a distribution over the positions
    logits = values.view(-1, job.model.checkpoint.config.num_labels)
    # A single logit is the log-odds of two classes.
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _parse_floats(response: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(response, np.float32).copy())


def _parse_embeddings(responses: Sequence[bytes]) -> Tensor:
    return F.normalize(torch.stack([_parse_floats(response) for response in responses]))


def _compare_logits(logits: Tensor, reference_logits: Tensor) -> SampleFidelity:
    divergences = kl_divergence(Head(logits, None), Head(reference_logits, None))
    return _sum_predictions(divergences, logits.argmax(1) == reference_logits.argmax(1))


def _compare_embeddings(embeddings: Tensor, references: Tensor) -> list[SampleFidelity]:
    """Compare unit embeddings, [num_samples, hidden_size]. `references` may have more rows.

    The KL divergence of unit-variance Gaussians around two embeddings is their cosine distance. Two embeddings agree
    if they have the same nearest neighbour among the other samples' float embeddings.
    """
    samples = []
    for index, embedding in enumerate(embeddings):
        similarities = torch.stack([embedding, references[index]]) @ references.T
        similarities[:, index] = -torch.inf
        neighbours = similarities.argmax(1)
        divergence = (embedding - references[index]).square().sum() / 2
        samples.append(_sum_predictions(divergence[None], neighbours[:1] == neighbours[1:]))
    return samples


def _sum_predictions(divergences: Tensor, agreements: Tensor) -> SampleFidelity:
    divergences = divergences.nan_to_num(nan=NON_FINITE_KL).clamp(0, NON_FINITE_KL)
    return SampleFidelity(float(divergences.sum()), int(agreements.sum()), len(divergences))
