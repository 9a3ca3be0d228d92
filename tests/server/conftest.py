import threading
import time
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest

import octavo
from octavo.generators.generator import BatchingConfig
from tests import tiny

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TIMEOUT_SECONDS = 60


class RunningServer(NamedTuple):
    port: int
    engine: Any

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def wait_until_idle(self):
        self.wait_until(lambda: self.engine.num_queued_sequences == 0 and not self.engine.generator.busy)


@pytest.fixture(scope="session")
def chat_checkpoint(tmp_path_factory):
    directory = tiny.save_checkpoint(tiny.build_model("llama"), tmp_path_factory.mktemp("chat"))
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return directory


@pytest.fixture(scope="session")
def model(chat_checkpoint):
    return octavo.load(chat_checkpoint, dtype="float32")


@pytest.fixture(scope="session")
def start_server(model):
    pytest.importorskip("fastapi")
    from octavo.server.app import create_app
    from octavo.server.server import Server, bind_socket

    @contextmanager
    def start(api_key=None, max_queue_length=64):
        batching = BatchingConfig(cache_tokens=4096, sequences=8)
        app = create_app(model, batching, api_key=api_key, max_model_len=4096, max_queue_length=max_queue_length)
        server = Server(app)
        with bind_socket("127.0.0.1", 0) as bound_socket:
            bound_socket.listen()
            thread = threading.Thread(target=server.run, args=([bound_socket],))
            thread.start()
            try:
                yield RunningServer(bound_socket.getsockname()[1], app.state.engine)
            finally:
                server.should_exit = True
                thread.join()

    return start


@pytest.fixture(scope="module")
def server(start_server):
    with start_server() as running_server:
        yield running_server
