"""An ASGI response that runs a job, and cancels it if the client disconnects."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from http import HTTPStatus

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.server.errors import APIError, convert_error
from octavo.server.formatting import ChoiceDelta
from octavo.server.jobs import Job

logger = logging.getLogger(__name__)

EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class JobResponse(Response):
    def __init__(self, job: Job, deltas: AsyncIterator[ChoiceDelta], release: Callable[[], None]) -> None:
        """`release` is called once, however the response ends."""
        super().__init__()
        self._job = job
        self._deltas = deltas
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = self._send_events(send) if self._job.request.stream else self._send_json(scope, receive, send)
        send_task = asyncio.create_task(sending)
        # The body has been read, so the next message is the disconnect.
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([send_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            send_task.cancel()
            disconnect_task.cancel()
            self._release()
        with suppress(asyncio.CancelledError):
            await send_task

    async def _send_json(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = [ChoiceDelta(index) for index in range(len(self._job.sequences))]
        async for delta in self._deltas:
            choices[delta.index].extend(delta)
        await JSONResponse(self._job.formatter.format_response(choices))(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def send_event(data: str, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})

        await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": EVENT_STREAM_HEADERS})
        formatter = self._job.formatter
        num_completion_tokens = 0
        try:
            async for delta in self._deltas:
                num_completion_tokens += delta.num_completion_tokens
                await send_event(json.dumps(formatter.format_chunk(delta)))
            if self._job.request.stream_options.include_usage:
                await send_event(json.dumps(formatter.format_usage_chunk(num_completion_tokens)))
        except Exception as error:  # the status has been sent, so the error can only be reported as an event
            if not isinstance(error, APIError):
                logger.exception("a streamed request failed")
            await send_event(json.dumps(convert_error(error).to_json()))
        await send_event("[DONE]", is_last=True)
