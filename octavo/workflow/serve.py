"""The `serve` command: an OpenAI-compatible HTTP server."""

import logging
from typing import Any

import torch

from octavo import defaults
from octavo.errors import InputError, require_integers
from octavo.generators.generator import BatchingConfig
from octavo.runtime.loader import load
from octavo.runtime.model_info import ModelInfo
from octavo.utils.extras import require_extra

logger = logging.getLogger(__name__)


class ServeResult(ModelInfo):
    url: str


def serve(
    model: Any,
    *,
    host: str = defaults.SERVE_HOST,
    port: int = defaults.SERVE_PORT,
    api_key: str | None = None,
    max_model_len: int | None = None,
    max_queue_length: int = defaults.SERVE_MAX_QUEUE_LENGTH,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> ServeResult:
    """Serve `model` until SIGTERM or SIGINT, and return once the running requests have finished."""
    require_extra("serve", "fastapi", "uvicorn")
    from octavo.server.access import is_loopback
    from octavo.server.app import create_app
    from octavo.server.server import Server, bind_socket

    require_integers(0, port=port)
    require_integers(1, max_queue_length=max_queue_length)
    require_integers(2, max_model_len=max_model_len)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty")
    if api_key is None and not is_loopback(host):
        raise InputError(f"--host {host} is not a loopback address, so the server needs --api-key")
    batching = BatchingConfig(cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)

    with bind_socket(host, port) as bound_socket:
        loaded_model = load(
            model,
            device=device,
            dtype=dtype,
            qlevel=qlevel,
            kv_format=kv_format,
            tokenizer=tokenizer,
            compile=compile,
            revision=revision,
        )
        context_length = loaded_model.limits.max_model_len
        max_model_len = max_model_len or context_length
        if max_model_len > context_length:
            raise InputError(f"max_model_len ({max_model_len}) exceeds the model's context length ({context_length})")
        app = create_app(
            loaded_model, batching, api_key=api_key, max_model_len=max_model_len, max_queue_length=max_queue_length
        )
        bound_socket.listen()
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{bound_socket.getsockname()[1]}/v1"
        logger.info("serving %s at %s", loaded_model.checkpoint.public_name, url)
        Server(app).run([bound_socket])
    return {"url": url, **loaded_model.describe()}
