"""Listening, and draining on a signal."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from octavo.errors import InputError

DRAIN_TIMEOUT_SECONDS = 300


class Server(uvicorn.Server):
    """SIGTERM or SIGINT stops new connections, and `run` returns when the running requests have finished."""

    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own version, do not raise the signal again: a drained server has finished normally."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self.handle_exit) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a port in use fails before the model loads, and no client waits for it."""
    # asyncio sets TCP_NODELAY only on the connections of a socket whose protocol is explicitly TCP.
    bound_socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound_socket.bind((host, port))
    except (OSError, OverflowError) as error:
        bound_socket.close()
        raise InputError(f"cannot listen on {host}:{port}: {error}") from error
    return bound_socket
