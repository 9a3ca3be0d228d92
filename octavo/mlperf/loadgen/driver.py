"""The LoadGen process. It runs as a script in the log directory, and imports nothing from Octavo.

LoadGen reads user.conf once per process, cannot be interrupted, and crashes after an exception in a callback.
In a separate process, its callbacks only forward queries, and the system under test can end a run by killing it.
"""

import argparse
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import mlperf_loadgen


def report_responses(report: Callable[[list[Any]], None], responses: list[tuple[int, bytes, int]]) -> None:
    """Pass `responses` (query id, bytes, token count) to the LoadGen function `report`, which copies the bytes."""
    if not responses:
        return
    loadgen_responses = []
    for query_id, data, token_count in responses:
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value
        loadgen_responses.append(mlperf_loadgen.QuerySampleResponse(query_id, address, len(data), token_count))
    report(loadgen_responses)


def forward_responses(connection: Connection) -> None:
    """Forward responses to LoadGen, and exit the process when the parent's end of `connection` closes."""
    try:
        while True:
            first_tokens, completions = connection.recv()
            report_responses(mlperf_loadgen.FirstTokenComplete, first_tokens)
            report_responses(mlperf_loadgen.QuerySamplesComplete, completions)
    finally:
        os._exit(1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--file-descriptor", type=int, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--scenario", required=True)
    parser.add_argument("--mode", required=True)
    parser.add_argument("--sample-count", type=int, required=True)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    connection = Connection(arguments.file_descriptor)
    threading.Thread(target=forward_responses, args=(connection,), daemon=True).start()

    settings = mlperf_loadgen.TestSettings()
    if settings.FromConfig("user.conf", arguments.model, arguments.scenario) != 0:
        sys.exit("LoadGen could not read user.conf")
    settings.scenario = getattr(mlperf_loadgen.TestScenario, arguments.scenario)
    settings.mode = getattr(mlperf_loadgen.TestMode, arguments.mode)
    log_settings = mlperf_loadgen.LogSettings()
    log_settings.enable_trace = False

    def issue_queries(query_ids: list[int], sample_indices: list[int]) -> None:
        connection.send((query_ids, sample_indices))

    def ignore_callback(*_: object) -> None:
        """The system under test holds all samples in memory and buffers no query."""

    system_under_test = mlperf_loadgen.ConstructFastSUT(issue_queries, ignore_callback)
    sample_library = mlperf_loadgen.ConstructQSL(
        arguments.sample_count, arguments.sample_count, ignore_callback, ignore_callback
    )
    mlperf_loadgen.StartTestWithLogSettings(system_under_test, sample_library, settings, log_settings)
    connection.send(None)
    os._exit(0)


if __name__ == "__main__":
    main()
