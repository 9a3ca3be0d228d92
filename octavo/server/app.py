"""The FastAPI application: routes and error handlers."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo.errors import InputError
from octavo.generators.generator import BatchingConfig
from octavo.generators.search import Decoding
from octavo.runtime.model import Model
from octavo.server.access import authorize_request, read_body
from octavo.server.async_engine import AsyncEngine
from octavo.server.errors import APIError, convert_error
from octavo.server.jobs import Job, JobFactory
from octavo.server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from octavo.server.responses import JobResponse

Body = TypeVar("Body", bound=GenerationRequest)


def create_app(
    model: Model, batching: BatchingConfig, *, api_key: str | None, max_model_len: int, max_queue_length: int
) -> FastAPI:
    """Build the application, with its generator warmed up. `app.state.engine` is its `AsyncEngine`."""
    decoding = Decoding(max_new_tokens=max_model_len - 1, stop_ids=model.checkpoint.stop_ids)
    generator = model.generator(decoding, batching, longest_prompt=1)
    generator.warm_up()
    engine = AsyncEngine(generator, max_queue_length)
    jobs = JobFactory(model, engine, max_model_len)
    start_time = int(time.time())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        engine.start()
        yield
        await asyncio.to_thread(engine.stop)

    # The documentation pages are off, because they load scripts from other hosts.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.engine = engine
    for error_class in (APIError, InputError, ValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _handle_error)

    async def run_job(request: Request, body_class: type[Body], create_job: Callable[[Body], Job]) -> Response:
        authorize_request(request, api_key)
        body = body_class.model_validate_json(await read_body(request))
        job = await asyncio.to_thread(create_job, body)  # tokenizing a long prompt would stall the event loop
        submission = engine.reserve(job.sequences)
        return JobResponse(job, jobs.iter_deltas(job, submission), functools.partial(engine.release, submission))

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        engine.require_healthy()
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        authorize_request(request, api_key)
        entry = {"id": jobs.model_name, "object": "model", "created": start_time, "owned_by": "octavo"}
        return {"object": "list", "data": [entry | {"max_model_len": max_model_len}]}

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await run_job(request, CompletionRequest, jobs.create_completion_job)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await run_job(request, ChatRequest, jobs.create_chat_job)

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    return convert_error(error).to_response()
