"""For any arrivals, stops and cancellations, the scheduler leaks no page and starves no request."""

from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.generators.scheduler import Request, Scheduler, compute_max_kv_len

LAST_ARRIVAL_STEP = 30
NO_TIMEOUT = 10**6


class Arrival(NamedTuple):
    step: int
    prompt_length: int
    max_new_tokens: int
    stop_length: int  # the output length at which a stop token is sampled
    timeout: int  # the number of steps until the request is cancelled


ARRIVALS = st.builds(
    Arrival,
    step=st.integers(0, LAST_ARRIVAL_STEP),
    prompt_length=st.integers(1, 40),
    max_new_tokens=st.integers(1, 25),
    stop_length=st.integers(1, 30),
    timeout=st.sampled_from([2, 9, NO_TIMEOUT, NO_TIMEOUT]),
)


def schedule_and_check_invariants(scheduler, num_pages):
    queue = list(scheduler.waiting)
    scheduled = scheduler.schedule()
    chunks = scheduled.decodes + scheduled.prefills
    assert sum(chunk.end - chunk.start for chunk in chunks) <= scheduler.max_step_tokens
    assert all(chunk.end <= len(chunk.request.pages) * scheduler.page_size for chunk in chunks)
    for request, _, _ in scheduled.prefills:
        assert request.num_prefill_tokens == len(request.prompt_tokens) + len(request.output_tokens)
    admitted = [request for request in scheduler.running if request in queue]
    assert admitted == queue[: len(admitted)], "admission is not first come, first served"
    allocated_pages = [page for request in scheduler.running for page in request.pages]
    assert sorted(allocated_pages + scheduler.free_pages) == list(range(1, num_pages + 1))
    return scheduled


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=20),
    num_pages=st.integers(1, 40),
    page_size=st.sampled_from([1, 4, 16, 200]),
    max_sequences=st.integers(1, 8),
    prefill_budget=st.integers(0, 30),
    num_beams=st.sampled_from([1, 1, 3]),
    is_asynchronous=st.booleans(),
)
def test_every_request_finishes_and_every_page_is_freed(
    arrivals, num_pages, page_size, max_sequences, prefill_budget, num_beams, is_asynchronous
):
    scheduler = Scheduler(
        num_pages=num_pages,
        page_size=page_size,
        max_sequences=max_sequences,
        max_step_tokens=max_sequences * num_beams + prefill_budget,
        num_beams=num_beams,
    )
    requests = {
        Request(index, [0] * arrival.prompt_length, arrival.max_new_tokens): arrival
        for index, arrival in enumerate(arrivals)
        if compute_max_kv_len(arrival.prompt_length, arrival.max_new_tokens, num_beams) <= scheduler.capacity
    }
    # An upper bound: one request at a time, and one token per step.
    serial_steps = sum(2 * (arrival.prompt_length + arrival.max_new_tokens + 2) for arrival in requests.values())
    in_flight = []
    for step in range(LAST_ARRIVAL_STEP + 1 + serial_steps):
        for request, arrival in requests.items():
            if step == arrival.step:
                scheduler.add(request)
            if step == arrival.step + arrival.timeout and not request.is_finished:
                scheduler.finish(request)
        sampled = schedule_and_check_invariants(scheduler, num_pages).sampling_requests
        if is_asynchronous:
            sampled, in_flight = in_flight, sampled
        for request in sampled:
            if request.is_finished:
                continue
            request.output_tokens.append(0)
            if len(request.output_tokens) == min(requests[request].stop_length, request.max_new_tokens):
                scheduler.finish(request)
    assert all(request.is_finished for request in requests)
    assert len(scheduler.free_pages) == num_pages
    assert len(scheduler.free_rows) == max_sequences
