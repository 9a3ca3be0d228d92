"""Beam search on the device, with the semantics of transformers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.generators.scheduler import Request
from octavo.generators.search import Decoding, SamplingMetadata, Search, SearchResult

MASKED_SCORE = -1e9
TOPK_CHUNK_SIZE = 64


class _Candidates(NamedTuple):
    """`[num_requests, num_candidates]` continuations, best first."""

    scores: Tensor
    parent_beams: Tensor
    tokens: Tensor


class BeamSearch(Search):
    """Beams never copy the KV cache: bit `b` of `lineage[row, index]` says that beam `b` attends to that token."""

    lineage: Tensor

    def __init__(self, decoding: Decoding, num_rows: int, max_kv_len: int, device: torch.device) -> None:
        super().__init__(decoding, num_rows, device)
        num_beams = decoding.beams
        self.lineage = torch.zeros(num_rows, max_kv_len + num_beams, dtype=torch.int32, device=device)
        self._beam_indices = torch.arange(num_beams, dtype=torch.int32, device=device)
        self._running_scores = torch.zeros(num_rows, num_beams, device=device)
        self._sequences = torch.zeros(num_rows, num_beams, decoding.max_new_tokens, dtype=torch.int32, device=device)
        self._finished_scores = torch.zeros(num_rows, num_beams, device=device)  # descending
        # Each row holds the length of the best finished hypothesis, then its tokens.
        self._best_hypotheses = torch.zeros(num_rows, 1 + decoding.max_new_tokens, dtype=torch.int32, device=device)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, inputs: dict[str, Tensor]) -> Tensor:
        """Each result row holds a finished flag, then the best hypothesis's length and tokens."""
        rows = metadata.rows
        is_first_step = (metadata.num_output_tokens == 0)[:, None]
        lengths = metadata.num_output_tokens[:, None] + 1
        max_lengths = metadata.max_new_tokens[:, None]

        candidates = self._select_candidates(logits, metadata, is_first_step)
        sequences = self._sequences[rows[:, None], candidates.parent_beams]
        token_indices = metadata.num_output_tokens.long()[:, None, None].expand(-1, candidates.tokens.shape[1], 1)
        sequences.scatter_(2, token_indices, candidates.tokens[..., None])
        has_stopped = (candidates.tokens[..., None] == self._stop_ids).any(2) | (lengths >= max_lengths)

        # Only a candidate among the best `beams` may become a finished hypothesis.
        num_beams = self.decoding.beams
        hypothesis_scores = candidates.scores[:, :num_beams] / lengths**self.decoding.length_penalty
        hypothesis_scores = hypothesis_scores.masked_fill(~has_stopped[:, :num_beams], MASKED_SCORE)
        finished_scores, best_hypotheses = self._add_hypotheses(
            rows=rows, scores=hypothesis_scores, sequences=sequences, lengths=lengths, is_first_step=is_first_step
        )

        running_scores, survivors = (candidates.scores + has_stopped * MASKED_SCORE).topk(num_beams)
        self._running_scores[rows] = running_scores
        self.last_tokens[rows] = candidates.tokens.gather(1, survivors)
        self._sequences[rows] = sequences.take_along_dim(survivors[..., None], 1)
        self._update_lineage(metadata, candidates.parent_beams.gather(1, survivors).int(), is_first_step)

        is_finished = self._is_finished(running_scores[:, :1], finished_scores[:, -1:], lengths, max_lengths)
        return torch.cat([is_finished.int(), best_hypotheses], 1)

    def parse_result(self, result: np.ndarray, request: Request) -> SearchResult:
        is_finished, length = result[:2]
        if not is_finished:
            return SearchResult(result[:0], finish_reason=None)
        tokens = result[2 : 2 + length]
        return SearchResult(tokens, "stop" if int(tokens[-1]) in self.decoding.stop_ids else "length")

    def _select_candidates(self, logits: Tensor, metadata: SamplingMetadata, is_first_step: Tensor) -> _Candidates:
        """Select enough continuations that `beams` of them continue, however many end in a stop id."""
        num_beams = self.decoding.beams
        num_candidates = max(2, 1 + len(self._stop_ids)) * num_beams
        logprobs = logits.log_softmax(1, torch.float32).unflatten(0, (-1, num_beams))
        logprobs = self._mask_early_stop(logprobs, metadata)
        tokens_per_beam = min(num_candidates, logprobs.shape[2])
        logprobs, tokens = _select_topk(logprobs, tokens_per_beam)
        # In the first step all beams are the same sequence, so only beam 0 contributes.
        initial_scores = (self._beam_indices > 0) * MASKED_SCORE
        beam_scores = torch.where(is_first_step, initial_scores, self._running_scores[metadata.rows])
        scores, indices = (logprobs + beam_scores[..., None]).flatten(1).topk(num_candidates)
        return _Candidates(scores, indices // tokens_per_beam, tokens.flatten(1).gather(1, indices).int())

    def _add_hypotheses(
        self, *, rows: Tensor, scores: Tensor, sequences: Tensor, lengths: Tensor, is_first_step: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Merge this step's hypotheses. Returns the rows' finished scores and best hypotheses."""
        finished_scores = self._finished_scores[rows].masked_fill(is_first_step, MASKED_SCORE)
        new_score, new_index = scores.max(1, keepdim=True)
        new_hypotheses = torch.cat([lengths, sequences.take_along_dim(new_index[..., None], 1)[:, 0]], 1)
        best_hypotheses = torch.where(new_score > finished_scores[:, :1], new_hypotheses, self._best_hypotheses[rows])
        finished_scores = torch.cat([finished_scores, scores], 1).topk(self.decoding.beams).values
        self._best_hypotheses[rows] = best_hypotheses
        self._finished_scores[rows] = finished_scores
        return finished_scores, best_hypotheses

    def _update_lineage(self, metadata: SamplingMetadata, parent_beams: Tensor, is_first_step: Tensor) -> None:
        """Each beam inherits its parent's tokens, and is the only one to attend to its own next token."""
        previous = self.lineage[metadata.rows].masked_fill(is_first_step, -1)
        parent_bits = (previous[:, None] >> parent_beams[..., None]) & 1
        lineage = (parent_bits << self._beam_indices[:, None]).sum(1, dtype=torch.int32)
        next_slots = (metadata.kv_len[:, None] + self._beam_indices).long()
        lineage.scatter_(1, next_slots, (1 << self._beam_indices).expand_as(next_slots))
        self.lineage[metadata.rows] = lineage

    def _is_finished(
        self, best_running_score: Tensor, worst_finished_score: Tensor, lengths: Tensor, max_lengths: Tensor
    ) -> Tensor:
        penalty = self.decoding.length_penalty
        early_stopping = self.decoding.early_stopping
        best_lengths = max_lengths if early_stopping == "never" and penalty > 0 else lengths
        cannot_improve = best_running_score / best_lengths**penalty <= worst_finished_score
        is_finished = (lengths >= max_lengths) | cannot_improve
        if early_stopping is True:
            is_finished |= worst_finished_score > MASKED_SCORE
        return is_finished


def _select_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `scores.topk(k)` of a `[num_requests, beams, vocab_size]` tensor in one pass over the vocabulary.

    The top `k` tokens lie in the `k` chunks with the largest maxima, or in the remainder after the last chunk.
    """
    num_chunks, remainder = divmod(scores.shape[2], TOPK_CHUNK_SIZE)
    chunked_size = num_chunks * TOPK_CHUNK_SIZE
    chunk_offsets = torch.arange(TOPK_CHUNK_SIZE, device=scores.device)
    chunk_maxima = scores[..., :chunked_size].unflatten(2, (num_chunks, TOPK_CHUNK_SIZE)).amax(3)
    best_chunks = chunk_maxima.topk(min(k, num_chunks)).indices
    chunk_tokens = (best_chunks[..., None] * TOPK_CHUNK_SIZE + chunk_offsets).flatten(2)
    remainder_tokens = (chunked_size + chunk_offsets[:remainder]).expand(*scores.shape[:2], -1)
    tokens = torch.cat([chunk_tokens, remainder_tokens], 2)
    values, indices = scores.gather(2, tokens).topk(k)
    return values, tokens.gather(2, indices)
