"""Continuous batching and page allocation, on integers and queues only.

A request's KV cache holds the prompt, then one token per beam for each decode step. Beams therefore share their
prompt's pages. Requests share nothing.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from octavo.generators.sampling_params import SamplingParams

NULL_ROW = 0  # the page table row of padding, and of a request that is not running


@dataclass(eq=False)
class Request:
    request_id: Hashable
    prompt_tokens: Sequence[int]
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    uniforms: np.ndarray | None = None  # a random number for each output token, unless the request is greedy
    output_tokens: list[int] = field(default_factory=list)  # those that the host has received
    num_sampled_tokens: int = 0  # includes a token that is still on the device
    num_computed_tokens: int = 0  # in the KV cache, once the scheduled steps have run
    num_prefill_tokens: int = 0  # the prompt and, after a preemption, the output
    row: int = NULL_ROW  # in the page table
    pages: list[int] = field(default_factory=list)
    is_finished: bool = False

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed_tokens < self.num_prefill_tokens


class Chunk(NamedTuple):
    """The range of a request's KV cache that one step computes."""

    request: Request
    start: int
    end: int


@dataclass
class SchedulerOutput:
    decodes: list[Chunk] = field(default_factory=list)
    prefills: list[Chunk] = field(default_factory=list)
    sampling_requests: list[Request] = field(default_factory=list)  # all decodes, then the prefills that complete
    requests_with_new_pages: list[Request] = field(default_factory=list)


class Scheduler:
    """First come, first served. When no page is free, the last admitted request is preempted and later recomputed."""

    def __init__(
        self, *, num_pages: int, page_size: int, max_sequences: int, max_step_tokens: int, num_beams: int
    ) -> None:
        self.page_size = page_size
        self.max_step_tokens = max_step_tokens
        self.num_beams = num_beams
        self.capacity = num_pages * page_size
        self.free_pages = list(range(num_pages, 0, -1))
        self.free_rows = list(range(max_sequences, NULL_ROW, -1))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.num_preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        request.is_finished = True
        if request.row == NULL_ROW:
            self.waiting.remove(request)
        else:
            self._evict(request)

    def schedule(self) -> SchedulerOutput:
        """Choose the next step: every decode, then prefill chunks up to the token budget."""
        output = SchedulerOutput()
        previous_preemptions = self.num_preemptions
        self._schedule_decodes(output)
        # A request that was just preempted may have a token on the device, so it must not be readmitted in this step.
        self._schedule_prefills(output, may_admit=self.num_preemptions == previous_preemptions)
        return output

    def _schedule_decodes(self, output: SchedulerOutput) -> None:
        for request in list(self.running):
            was_preempted = request.row == NULL_ROW
            if was_preempted or request.is_prefilling or request.num_sampled_tokens >= request.max_new_tokens:
                continue
            if self._reserve_decode_slots(request, output):
                output.decodes.append(self._advance(request, self.num_beams, output))

    def _schedule_prefills(self, output: SchedulerOutput, may_admit: bool) -> None:
        token_budget = self.max_step_tokens - len(output.decodes) * self.num_beams
        prefilling = deque(request for request in self.running if request.is_prefilling)
        while token_budget > 0:
            if prefilling:
                request = prefilling.popleft()
            elif may_admit and self._can_admit():
                request = self._admit(output)
            else:
                return
            num_tokens = min(request.num_prefill_tokens - request.num_computed_tokens, token_budget)
            output.prefills.append(self._advance(request, num_tokens, output))
            token_budget -= num_tokens

    def _advance(self, request: Request, num_tokens: int, output: SchedulerOutput) -> Chunk:
        start = request.num_computed_tokens
        request.num_computed_tokens += num_tokens
        if not request.is_prefilling:
            request.num_sampled_tokens += 1
            output.sampling_requests.append(request)
        return Chunk(request, start, request.num_computed_tokens)

    def _can_admit(self) -> bool:
        if not self.waiting or not self.free_rows:
            return False
        num_remaining_pages = len(self.free_pages) - self._count_initial_pages(self.waiting[0])
        if num_remaining_pages >= len(self.running):
            return True
        # Keeping a page for each request that may grow prevents a cycle of admission and preemption.
        num_growing_requests = sum(len(request.pages) < self._count_max_pages(request) for request in self.running)
        return num_remaining_pages >= num_growing_requests

    def _admit(self, output: SchedulerOutput) -> Request:
        request = self.waiting.popleft()
        request.row = self.free_rows.pop()
        request.num_prefill_tokens = len(request.prompt_tokens) + len(request.output_tokens)
        request.pages = [self.free_pages.pop() for _ in range(self._count_initial_pages(request))]
        self.running.append(request)
        output.requests_with_new_pages.append(request)
        return request

    def _reserve_decode_slots(self, request: Request, output: SchedulerOutput) -> bool:
        """Allocate a page if the next decode needs one. Returns False if that preempted `request` itself."""
        if request.num_computed_tokens + self.num_beams <= len(request.pages) * self.page_size:
            return True
        if not self.free_pages:
            last_admitted = self.running[-1]
            self._evict(last_admitted)
            self.waiting.appendleft(last_admitted)
            self.num_preemptions += 1
            if last_admitted is request:
                return False
        request.pages.append(self.free_pages.pop())
        output.requests_with_new_pages.append(request)
        return True

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.free_pages += request.pages
        self.free_rows.append(request.row)
        request.row = NULL_ROW
        request.num_computed_tokens = 0
        request.pages = []

    def _count_initial_pages(self, request: Request) -> int:
        """Beams cannot be recomputed from one token list, so a beam search reserves all its pages at admission."""
        if self.num_beams > 1:
            return self._count_max_pages(request)
        return math.ceil((len(request.prompt_tokens) + len(request.output_tokens)) / self.page_size)

    def _count_max_pages(self, request: Request) -> int:
        max_kv_len = compute_max_kv_len(len(request.prompt_tokens), request.max_new_tokens, self.num_beams)
        return math.ceil(max_kv_len / self.page_size)


def compute_max_kv_len(prompt_length: int, max_new_tokens: int, num_beams: int) -> int:
    """Return the most cache slots that a request can use. Its last token is sampled, but never computed."""
    return prompt_length + (max_new_tokens - 1) * num_beams
