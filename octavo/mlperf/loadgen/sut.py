"""The system under test: it starts the LoadGen process, and serves its queries with an engine."""

import subprocess
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from octavo.generators.engine import Engine
from octavo.mlperf.loadgen.logs import TRACE_LOG, DetailLog, read_detail_log, require_complete_logs
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.ops.step import Sample
from octavo.utils.logging import track_progress

# An Offline query can hold millions of samples, and the device would be idle while all of them were submitted.
MAX_SUBMITTED_SAMPLES = 2048
_DRIVER_PATH = Path(__file__).with_name("driver.py")

Response = tuple[Hashable, bytes, int]  # query id, data, token count


def run_loadgen(engine: Engine, samples: Sequence[Sample], settings: LoadGenSettings, directory: Path) -> DetailLog:
    """Run one LoadGen test, and write its logs and user.conf to `directory`.

    LoadGen runs with `directory` as its working directory, so an audit.config in the caller's has no effect.
    """
    for sample in samples:
        engine.check(sample)
    engine.warm_up()
    directory.mkdir(parents=True, exist_ok=True)
    settings.write_conf_files(directory)
    # user.conf can change this setting, and LoadGen crashes if the responses disagree with it.
    uses_token_latencies = settings.compute_effective_values()["use_token_latencies"]

    description = f"{settings.scenario} {'accuracy' if settings.is_accuracy else 'performance'}"
    expected_count = len(samples) if settings.is_accuracy else None
    connection, driver_connection = Pipe()
    with connection, driver_connection, _start_driver(driver_connection, settings, len(samples), directory) as driver:
        driver_connection.close()
        try:
            completed_ids = _serve_queries(engine, samples, settings, connection, uses_token_latencies)
            for _ in track_progress(completed_ids, description, expected_count):
                pass
        except (EOFError, ConnectionError) as error:
            raise RuntimeError(f"the LoadGen process ended unexpectedly, with exit status {driver.wait()}") from error
        finally:
            driver.kill()
    (directory / TRACE_LOG).unlink(missing_ok=True)
    require_complete_logs(directory, is_accuracy=settings.is_accuracy)
    return read_detail_log(directory)


def _start_driver(
    connection: Connection, settings: LoadGenSettings, sample_count: int, directory: Path
) -> "subprocess.Popen[bytes]":
    command = [
        sys.executable,
        "-P",  # keeps the driver's directory off sys.path
        str(_DRIVER_PATH),
        f"--file-descriptor={connection.fileno()}",
        f"--model={settings.loadgen_model}",
        f"--scenario={settings.loadgen_scenario}",
        f"--mode={'AccuracyOnly' if settings.is_accuracy else 'PerformanceOnly'}",
        f"--sample-count={sample_count}",
    ]
    return subprocess.Popen(
        command,
        cwd=directory,
        pass_fds=[connection.fileno()],
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches only this process, which then kills the driver
    )


def _serve_queries(
    engine: Engine,
    samples: Sequence[Sample],
    settings: LoadGenSettings,
    connection: Connection,
    uses_token_latencies: bool,
) -> Iterator[Hashable]:
    """Serve queries until the driver sends None, and yield the id of each completed query."""
    reports_first_token = uses_token_latencies and settings.scenario != "Offline"
    waiting_queries: deque[tuple[int, int]] = deque()
    partial_outputs: dict[Hashable, list[np.ndarray]] = {}

    def create_response(query_id: Hashable, values: np.ndarray) -> Response:
        token_count = len(values) if uses_token_latencies else 0
        return query_id, values.astype(settings.benchmark.response_dtype).tobytes(), token_count

    while True:
        while not (engine.busy or waiting_queries) or connection.poll():
            message = connection.recv()
            if message is None:
                return
            query_ids, sample_indices = message
            waiting_queries.extend(zip(query_ids, sample_indices, strict=True))
        while waiting_queries and len(partial_outputs) < MAX_SUBMITTED_SAMPLES:
            query_id, sample_index = waiting_queries.popleft()
            partial_outputs[query_id] = []
            engine.submit(query_id, samples[sample_index])

        first_tokens = []
        completions = []
        for output in engine.step():
            if reports_first_token and not partial_outputs[output.key]:
                first_tokens.append(create_response(output.key, output.values[:1]))
            partial_outputs[output.key].append(output.values)
            if output.finished:
                completions.append(create_response(output.key, np.concatenate(partial_outputs.pop(output.key))))
        if first_tokens or completions:
            connection.send((first_tokens, completions))
        for completed_id, _, _ in completions:
            yield completed_id
