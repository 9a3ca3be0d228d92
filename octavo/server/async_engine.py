"""Runs a generator on its own thread, for requests from an asyncio event loop."""

import asyncio
import functools
import itertools
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from octavo.generators.engine import Output
from octavo.generators.generator import Generator
from octavo.generators.sampling_params import SamplingParams
from octavo.ops.step import Sample
from octavo.server.errors import APIError

logger = logging.getLogger(__name__)

CallResult = TypeVar("CallResult")


class SequenceRequest(NamedTuple):
    prompt_tokens: list[int]
    max_new_tokens: int
    sampling: SamplingParams


class Submission:
    """The sequences of one HTTP request. They count against the queue limit until `AsyncEngine.release`."""

    def __init__(self, submission_id: int, requests: Sequence[SequenceRequest]) -> None:
        self.requests = requests
        self.keys = [(submission_id, index) for index in range(len(requests))]
        self.outputs: asyncio.Queue[Output | APIError] = asyncio.Queue()


class AsyncEngine:
    """Only the engine thread uses the generator. The event loop sends it commands, which it runs between steps."""

    def __init__(self, generator: Generator, max_queue_length: int) -> None:
        self.generator = generator
        self._has_failed = False  # used only by the event loop
        self.num_queued_sequences = 0
        self._max_queue_length = max_queue_length
        self._submission_ids = itertools.count()
        self._submissions: dict[int, Submission] = {}
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run_loop, name="octavo-engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def require_healthy(self) -> None:
        if self._has_failed:
            raise _create_failure_error()

    def require_capacity(self, num_sequences: int) -> None:
        self.require_healthy()
        limit = self._max_queue_length
        if num_sequences > limit:
            raise APIError(HTTPStatus.BAD_REQUEST, f"the request has {num_sequences} sequences; the limit is {limit}")
        if self.num_queued_sequences + num_sequences > limit:
            raise APIError(HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full ({limit} sequences); retry later")

    def reserve(self, requests: Sequence[SequenceRequest]) -> Submission:
        """Validate `requests`, and reserve their entries in the queue."""
        self.require_capacity(len(requests))
        for request in requests:
            if request.max_new_tokens > 0:
                self.generator.check(Sample(request.prompt_tokens), request.max_new_tokens)
        submission_id = next(self._submission_ids)
        self._submissions[submission_id] = Submission(submission_id, requests)
        self.num_queued_sequences += len(requests)
        return self._submissions[submission_id]

    def release(self, submission: Submission) -> None:
        """Cancel the sequences that are still running, and free the queue entries."""
        submission_id, _ = submission.keys[0]
        del self._submissions[submission_id]
        self.num_queued_sequences -= len(submission.keys)
        for key in submission.keys:
            self._commands.put(functools.partial(self.generator.cancel, key))

    async def generate(self, submission: Submission) -> AsyncIterator[tuple[int, Output]]:
        """Start the sequences, and yield each output with its sequence's index."""
        for key, request in zip(submission.keys, submission.requests):
            sample = Sample(request.prompt_tokens)
            submit = functools.partial(self.generator.submit, key, sample, request.max_new_tokens, request.sampling)
            self._commands.put(submit)
        num_running = len(submission.keys)
        while num_running:
            output = await submission.outputs.get()
            if isinstance(output, APIError):
                raise output
            if output.finished:
                num_running -= 1
            _, index = output.key
            yield index, output

    async def run_on_engine_thread(self, function: Callable[[], CallResult]) -> CallResult:
        """Run `function`, which uses the model, between two steps."""
        future: Future[CallResult] = Future()

        def run_function() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(run_function)
        return await asyncio.wrap_future(future)

    def _run_loop(self) -> None:
        """Alternate commands and steps. After a failure, only commands run, so that no caller waits forever."""
        is_healthy = True
        while True:
            try:
                if not self._run_commands(should_wait=not (is_healthy and self.generator.busy)):
                    return
                if is_healthy:
                    self._loop.call_soon_threadsafe(self._deliver_outputs, self.generator.step())
            except Exception:
                logger.exception("the engine failed")
                is_healthy = False
                self._loop.call_soon_threadsafe(self._fail_submissions)

    def _run_commands(self, should_wait: bool) -> bool:
        """Run the commands that are queued now. Returns False once the engine is to stop."""
        for _ in range(max(self._commands.qsize(), 1 if should_wait else 0)):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _deliver_outputs(self, outputs: list[Output]) -> None:
        for output in outputs:
            submission_id, _ = output.key
            if submission_id in self._submissions:
                self._submissions[submission_id].outputs.put_nowait(output)

    def _fail_submissions(self) -> None:
        self._has_failed = True
        for submission in self._submissions.values():
            submission.outputs.put_nowait(_create_failure_error())


def _create_failure_error() -> APIError:
    """Each request needs its own exception: a shared one would keep every request's frames in its traceback."""
    return APIError(HTTPStatus.SERVICE_UNAVAILABLE, "the engine has failed; see the server's log")
