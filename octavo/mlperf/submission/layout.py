"""Copying one scenario's full logs into the layout of MLPerf's submission tree."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from octavo.mlperf.loadgen.logs import ACCURACY_LOG, ACCURACY_TEXT, DETAIL_LOG, SUMMARY_LOG
from octavo.mlperf.loadgen.settings import USER_CONF
from octavo.mlperf.submission.compliance import (
    BASELINE_ACCURACY,
    COMPLIANCE_ACCURACY,
    VERIFY_ACCURACY,
    VERIFY_PERFORMANCE,
)
from octavo.utils.output_file import write_text

ACCURACY_DIRECTORY = Path("accuracy")
PERFORMANCE_DIRECTORY = Path("performance/run_1")
MEASUREMENTS = "measurements.json"
README = "README.md"

KEPT_LOG_BYTES = 4096  # at each end of a truncated accuracy log
_RUN_LOGS = (SUMMARY_LOG, DETAIL_LOG)


def copy_scenario_results(source: Path, destination: Path, compliance_test: str | None) -> None:
    """Copy the files that the submission checker accepts from the full logs in `source`, which are not changed.

    `source` has the layout that MLPerf's verification scripts read: a compliance run's files are all in one directory.
    """
    _copy_files(source, destination, (README, MEASUREMENTS))
    _copy_files(source / PERFORMANCE_DIRECTORY, destination, (USER_CONF,))
    _copy_files(source / PERFORMANCE_DIRECTORY, destination / PERFORMANCE_DIRECTORY, _RUN_LOGS)
    _copy_files(source / ACCURACY_DIRECTORY, destination / ACCURACY_DIRECTORY, _RUN_LOGS)
    _copy_truncated_accuracy_log(source / ACCURACY_DIRECTORY, destination / ACCURACY_DIRECTORY)
    if compliance_test is None:
        return

    test_source = source / compliance_test
    test_destination = destination / compliance_test
    _copy_files(test_source, test_destination, (VERIFY_ACCURACY, VERIFY_PERFORMANCE))
    _copy_files(test_source, test_destination / PERFORMANCE_DIRECTORY, _RUN_LOGS)
    _copy_files(test_source, test_destination / ACCURACY_DIRECTORY, (BASELINE_ACCURACY, COMPLIANCE_ACCURACY))
    _copy_truncated_accuracy_log(test_source, test_destination / ACCURACY_DIRECTORY)


def _copy_files(source: Path, destination: Path, names: Iterable[str]) -> None:
    """Copy those of `names` that exist."""
    destination.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, destination / name)


def _copy_truncated_accuracy_log(source: Path, destination: Path) -> None:
    """Copy both ends of the accuracy log, and accuracy.txt with the SHA-256 of the whole log appended."""
    with (source / ACCURACY_LOG).open("rb") as log:
        log_hash = hashlib.file_digest(log, "sha256").hexdigest()
        is_truncated = log.tell() > 2 * KEPT_LOG_BYTES
        log.seek(0)
        content = log.read(KEPT_LOG_BYTES)
        if is_truncated:
            content += b"\n\n...\n\n"
            log.seek(-KEPT_LOG_BYTES, os.SEEK_END)
        content += log.read()
    write_text(destination / ACCURACY_LOG, content.decode())

    scores_path = source / ACCURACY_TEXT
    scores_text = scores_path.read_text() if scores_path.exists() else ""
    write_text(destination / ACCURACY_TEXT, f"{scores_text}hash={log_hash}\n")
