"""Limits, access control, disconnects, engine failures and draining."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

import octavo
from tests import REPOSITORY

NUM_RANDOM_REQUESTS = int(os.environ.get("OCTAVO_SERVER_REQUESTS", 150))
SHORT_BODY = {"prompt": "The town", "max_tokens": 2}
# Greedy search on the random model never samples the stop token.
LONG_BODY = {"prompt": "The town", "max_tokens": 4000, "temperature": 0}
INVALID_BODIES = [
    b"",
    b'{"prompt": "The',
    b"\xff\xfe",
    b"[]",
    b"[" * 5000,
    b'{"prompt": "a \\ud83d"}',
    b'{"prompt": "a", "temperature": NaN}',
    {},
    {"prompt": []},
    {"prompt": [[]]},
    {"prompt": [99999]},
    {"prompt": [10**30]},
    {"prompt": ["a", 1]},
    {"prompt": "a", "max_tokens": -1},
    {"prompt": "a", "max_tokens": 0},
    {"prompt": "a", "max_tokens": 10**20},
    {"prompt": "a", "top_p": 0},
    {"prompt": "a", "logprobs": 21},
    {"prompt": "a", "suffix": "b"},
    {"prompt": ["a"] * 65},
]


def send_request(port, body, path="/v1/completions", headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
    return connection


def post_request(port, body, **options):
    """Return the status and the parsed body."""
    connection = send_request(port, body, **options)
    response = connection.getresponse()
    content = json.loads(response.read())
    connection.close()
    if response.status != 200:
        assert content["error"].keys() == {"message", "type", "param", "code"}
    return response.status, content


def get_health_status(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/health")
    return connection.getresponse().status


def send_random_request(port, seed):
    rng = random.Random(seed)
    action = rng.choice(["complete", "complete", "invalid", "wrong path", "disconnect", "stream", "truncate"])
    if action == "complete":
        prompt = rng.choices(range(1, 1000), k=rng.randint(1, 150))
        status, content = post_request(port, SHORT_BODY | {"prompt": prompt, "top_k": rng.choice([0, 5])})
        assert status == 200
        assert content["usage"]["prompt_tokens"] == len(prompt)
    elif action == "invalid":
        assert post_request(port, rng.choice(INVALID_BODIES))[0] == 400
    elif action == "wrong path":
        assert post_request(port, SHORT_BODY, path="/v1/embeddings")[0] == 404
    elif action == "truncate":
        send_request(port, b'{"prompt"', headers={"Content-Length": "100"}).close()
    else:
        connection = send_request(port, LONG_BODY | {"stream": action == "stream"})
        if action == "stream":
            response = connection.getresponse()
            assert response.status == 200
            assert response.readline().startswith(b"data: ")
            response.close()
        connection.close()


@pytest.mark.slow
def test_random_requests_get_the_right_status_and_leak_no_page(server):
    scheduler = server.engine.generator.scheduler
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send_random_request, [server.port] * NUM_RANDOM_REQUESTS, range(NUM_RANDOM_REQUESTS)))
    server.wait_until_idle()
    assert len(scheduler.free_pages) * scheduler.page_size == scheduler.capacity
    assert get_health_status(server.port) == 200


@pytest.mark.parametrize("body", INVALID_BODIES, ids=lambda body: str(body)[:40])
def test_invalid_body_gets_status_400(body, server):
    assert post_request(server.port, body)[0] == 400


def test_length_error_names_the_request_field(server):
    _, content = post_request(server.port, {"prompt": [5, 6], "max_tokens": 4095})
    assert "(2) + max_tokens (4095) exceeds the server's max_model_len (4096)" in content["error"]["message"]


def test_top_logprobs_without_logprobs_gets_status_400(server):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "top_logprobs": 2}
    status, content = post_request(server.port, body, path="/v1/chat/completions")
    assert (status, content["error"]["param"]) == (400, "top_logprobs")


def test_failure_in_a_stream_is_sent_as_an_event_and_keeps_the_engine_running(server, model, monkeypatch):
    def raise_error(sequences, num_top):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(model, "compute_logprobs", raise_error)
    connection = send_request(server.port, SHORT_BODY | {"echo": True, "logprobs": 1, "stream": True})
    _, error_event, last_event = connection.getresponse().read().split(b"data: ")
    connection.close()
    assert json.loads(error_event)["error"]["type"] == "server_error"
    assert last_event.strip() == b"[DONE]"
    assert post_request(server.port, SHORT_BODY)[0] == 200


def test_oversized_body_gets_status_413_before_it_is_sent(server):
    assert post_request(server.port, b"", headers={"Content-Length": str(10**9)})[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_gets_status_429_until_a_disconnect_cancels_a_request(stream, start_server):
    with start_server(max_queue_length=1) as server:
        connection = send_request(server.port, LONG_BODY | {"stream": stream})
        server.wait_until(lambda: server.engine.generator.scheduler.running)
        (request,) = server.engine.generator.scheduler.running
        assert post_request(server.port, SHORT_BODY)[0] == 429
        connection.close()
        server.wait_until_idle()
        assert len(request.output_tokens) < LONG_BODY["max_tokens"]
        assert post_request(server.port, SHORT_BODY)[0] == 200


def test_api_key_is_required_when_set(start_server):
    with start_server(api_key="secret") as server:
        assert post_request(server.port, SHORT_BODY)[0] == 401
        assert post_request(server.port, SHORT_BODY, headers={"Authorization": "Bearer other"})[0] == 401
        assert post_request(server.port, SHORT_BODY, headers={"Authorization": "Bearer secret"})[0] == 200
        assert get_health_status(server.port) == 200


@pytest.mark.parametrize("headers", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}])
def test_server_without_a_key_rejects_other_sites(headers, server):
    assert post_request(server.port, SHORT_BODY, headers=headers)[0] == 403


def test_other_host_needs_an_api_key(model, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.setattr("octavo.server.server.bind_socket", lambda host, port: pytest.fail("the socket was bound"))
    with pytest.raises(octavo.InputError, match="needs --api-key"):
        octavo.serve(model, host="0.0.0.0")


def test_engine_failure_fails_requests_and_health(start_server, monkeypatch):
    def raise_error():
        raise RuntimeError("out of memory")

    with start_server() as server:
        monkeypatch.setattr(server.engine.generator, "step", raise_error)
        assert post_request(server.port, SHORT_BODY)[0] == 503
        assert post_request(server.port, SHORT_BODY)[0] == 503
        assert get_health_status(server.port) == 503


@pytest.mark.slow
def test_sigterm_drains_running_requests(chat_checkpoint):
    pytest.importorskip("fastapi")
    command = [sys.executable, "-m", "octavo", "serve", chat_checkpoint, "--port", "0"]
    with subprocess.Popen(command, cwd=REPOSITORY, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            address_line = next(line for line in process.stderr if b"serving" in line)
            port = int(re.search(rb":(\d+)/v1", address_line)[1])
            response = send_request(port, LONG_BODY | {"max_tokens": 200, "stream": True}).getresponse()
            response.readline()
            process.send_signal(signal.SIGTERM)
            events = response.read().split(b"data: ")
            assert json.loads(events[-2])["choices"][0]["finish_reason"] == "length"
            assert events[-1].strip() == b"[DONE]"
            assert process.wait(60) == 0
        finally:
            process.kill()
