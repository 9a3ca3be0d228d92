"""LoadGen's log files."""

import errno
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from octavo.errors import InputError
from octavo.utils.output_file import write_text
from octavo.utils.text_io import MAX_DATA_BYTES, read_text

ACCURACY_LOG = "mlperf_log_accuracy.json"
DETAIL_LOG = "mlperf_log_detail.txt"
SUMMARY_LOG = "mlperf_log_summary.txt"
TRACE_LOG = "mlperf_log_trace.json"
ACCURACY_TEXT = "accuracy.txt"

MAX_REPORTED_PROBLEMS = 5
_RECORD_PREFIX = ":::MLLOG "
_NANOSECONDS_PER_MILLISECOND = 1e6
_TAIL_BYTES = 4096

# Each metric, and the detail log's keys for it in the different scenarios.
_THROUGHPUT_KEYS = {
    "samples_per_second": (
        "result_samples_per_second",
        "result_completed_samples_per_sec",
        "result_qps_without_loadgen_overhead",
    ),
    "tokens_per_second": ("result_tokens_per_second", "result_completed_tokens_per_second"),
    "inferred_tokens_per_second": ("result_inferred_tokens_per_second", "result_inferred_completed_tokens_per_second"),
}
_LATENCY_KEYS = {
    "early_stopping_estimate_ms": "early_stopping_latency_ss",
    "latency_p90_ms": "result_90.00_percentile_latency_ns",
    "latency_p99_ms": "result_99.00_percentile_latency_ns",
    "first_token_p99_ms": "result_first_token_99.00_percentile_latency_ns",
    "time_per_token_p99_ms": "result_time_per_output_token_99.00_percentile_ns",
}
_EARLY_STOPPING_KEYS = {
    "early_stopping_result": "latency",
    "early_stopping_tpot_result": "time per output token",
    "early_stopping_ttft_result": "time to first token",
}


class AccuracyLogEntry(NamedTuple):
    sample_index: int
    data: bytes
    first_token: bytes | None = None
    token_count: int | None = None


class DetailLog(NamedTuple):
    """The last value of each key in mlperf_log_detail.txt, and the messages of its error records."""

    values: dict[str, Any]
    errors: list[str]

    @property
    def valid(self) -> bool:
        """Whether LoadGen logged no error and, in a performance run, a VALID result."""
        is_accuracy = self.values.get("effective_test_mode") == "AccuracyOnly"
        return not self.errors and (is_accuracy or self.values.get("result_validity") == "VALID")

    @property
    def problems(self) -> list[str]:
        """LoadGen's reasons for an invalid run. The list is empty only if the run is valid."""
        if self.valid:
            return []
        reasons = [self.values.get("result_invalid_reason", ""), *self._list_early_stopping_failures(), *self.errors]
        messages = [" ".join(reason.split()) for reason in reasons if reason.strip()]
        if not messages:
            return [f"LoadGen logged no VALID result; see {SUMMARY_LOG}"]
        return list(dict.fromkeys(messages))[:MAX_REPORTED_PROBLEMS]

    def get_metrics(self) -> dict[str, float]:
        """Return the throughput and latency results. Offline has no latencies, which would only measure queueing."""
        metrics = {}
        for metric, keys in _THROUGHPUT_KEYS.items():
            for key in keys:
                if key in self.values:
                    metrics[metric] = float(self.values[key])
        if self.values["effective_scenario"] == "Offline":
            return metrics
        for metric, key in _LATENCY_KEYS.items():
            if key in self.values:
                metrics[metric] = self.values[key] / _NANOSECONDS_PER_MILLISECOND
        return metrics

    def _list_early_stopping_failures(self) -> list[str]:
        """LoadGen omits these from `result_invalid_reason`."""
        if self.values.get("early_stopping_met", True):
            return []
        failures = []
        for key, quantity in _EARLY_STOPPING_KEYS.items():
            message = self.values.get(key, "").replace("*", "")
            if message.strip() and "Run successful" not in message:
                failures.append(f"Early stopping is not satisfied for {quantity}: {message}")
        return failures


def read_detail_log(directory: Path) -> DetailLog:
    values = {}
    errors = []
    for line in read_text(directory / DETAIL_LOG, MAX_DATA_BYTES).splitlines():
        if not line.startswith(_RECORD_PREFIX):
            continue
        try:
            record = json.loads(line.removeprefix(_RECORD_PREFIX))
        except ValueError as error:
            raise InputError(f"{directory / DETAIL_LOG} is truncated or corrupt: {error}") from error
        values[record["key"]] = record["value"]
        if record["metadata"]["is_error"]:
            errors.append(str(record["value"]))
    return DetailLog(values, errors)


def require_complete_logs(directory: Path, *, is_accuracy: bool) -> None:
    """Raise `OSError` for a log that lacks its last record. LoadGen ignores write errors, such as a full disk."""
    last_detail_key = "power_end" if is_accuracy else "num_errors"
    last_record_patterns = {
        ACCURACY_LOG: r"\n\]\n\Z",
        DETAIL_LOG: rf'"key": "{last_detail_key}".*\n(.*\n)*\Z',
        SUMMARY_LOG: r"(?i)errors? encountered.*\n\Z",
    }
    for name, pattern in last_record_patterns.items():
        path = directory / name
        if not path.exists() or not re.search(pattern, _read_tail(path)):
            raise OSError(errno.ENOSPC, "LoadGen could not write the whole log; the disk is probably full", str(path))


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(-min(_TAIL_BYTES, path.stat().st_size), os.SEEK_END)
        return file.read().decode(errors="replace")


def read_accuracy_log(path: Path) -> list[AccuracyLogEntry]:
    text = read_text(path, MAX_DATA_BYTES)
    try:
        return [_parse_entry(entry) for entry in json.loads(text)]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not a LoadGen accuracy log: {error!r}") from error


def _parse_entry(entry: dict[str, Any]) -> AccuracyLogEntry:
    return AccuracyLogEntry(
        sample_index=int(entry["qsl_idx"]),
        data=bytes.fromhex(entry["data"]),
        first_token=bytes.fromhex(entry["token_data"]) if "token_data" in entry else None,
        token_count=entry.get("token_count"),
    )


def write_accuracy_log(path: Path, responses: Sequence[bytes]) -> None:
    """Write `responses`, which are in sample order, in LoadGen's format."""
    lines = [
        json.dumps({"seq_id": index, "qsl_idx": index, "data": data.hex().upper()})
        for index, data in enumerate(responses)
    ]
    write_text(path, "[\n" + ",\n".join(lines) + "\n]\n")
