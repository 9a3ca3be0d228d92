"""A command that is killed, or whose disk fills up, gives an uninterrupted run's results when it is repeated."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import octavo
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, read_accuracy_log
from octavo.utils.output_directory import FILE_LIST

pytestmark = pytest.mark.slow

DATA_OPTIONS = {"data": "sample", "samples": 3, "max_new_tokens": 3}
CALIBRATION_OPTIONS = {"calibration": "sample", "calibration_samples": 2, "max_length": 64}
COMMAND_OPTIONS = {
    "calibrate": CALIBRATION_OPTIONS,
    "export": {},
    "loadgen": DATA_OPTIONS | {"shards": 2},
    "run": DATA_OPTIONS | CALIBRATION_OPTIONS | {"duration": 0.0001},
}
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir")
TIMING_KEYS = ("seconds", "performance")
FILLER = "filler"
EXIT_OS_ERROR = 2
NUM_TRIALS = int(os.environ.get("OCTAVO_INTERRUPTION_TRIALS", 2))

# Each command runs in a fork of a process that has already imported everything.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "torch._dynamo", "nltk", "scipy.stats"] + [f"octavo.workflow.{name}" for name in COMMAND_OPTIONS]
)


def run_command(command, model, out, fault, fault_index, connection):
    """Run in a subprocess. `fault(out)` is called just before file operation number `fault_index` inside `out`."""
    event_indices = itertools.count()

    def count_file_operation(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(out)) and next(event_indices) == fault_index:
            fault(out)

    sys.addaudithook(count_file_operation)
    try:
        result = getattr(octavo, command)(model, out, **COMMAND_OPTIONS[command])
    except OSError as error:
        connection.send(str(error))
        sys.exit(EXIT_OS_ERROR)
    connection.send((next(event_indices), json.dumps(result).replace(str(out), "OUT")))


def run_in_subprocess(command, model, out, fault=None, fault_index=None):
    """Return the exit code, and what the command sent: its operation count and result, or its error message."""
    receiver, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=run_command, args=(command, model, out, fault, fault_index, sender))
    process.start()
    sender.close()
    message = None
    with suppress(EOFError):
        message = receiver.recv()
    process.join()
    return process.exitcode, message


def send_sigkill(out):
    os.kill(os.getpid(), signal.SIGKILL)


def send_sigterm(out):
    os.kill(os.getpid(), signal.SIGTERM)


def fill_disk(out):
    with suppress(OSError):
        (out / FILLER).write_bytes(bytes(shutil.disk_usage(out).total))


def remove_timings(value):
    if not isinstance(value, dict):
        return value
    return {key: remove_timings(item) for key, item in value.items() if key not in TIMING_KEYS}


def read_results(out):
    """Map each file under `out` to the part of its content that does not depend on time."""
    results = {}
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        name = path.relative_to(out).as_posix()
        if (
            name.startswith("performance/")
            or path.suffix in (".html", ".conf")
            or path.name.endswith(("detail.txt", "summary.txt"))
        ):
            results[name] = None
        elif path.name == ACCURACY_LOG:
            results[name] = {entry.sample_index: entry.data for entry in read_accuracy_log(path)}
        elif path.suffix == ".json":
            results[name] = remove_timings(json.loads(path.read_text().replace(str(out), "OUT")))
        else:
            results[name] = path.read_bytes()
    return results


class UninterruptedRun:
    def __init__(self, command, model, out):
        self.command = command
        self.model = model
        exit_code, (self.num_file_operations, result) = run_in_subprocess(command, model, out)
        assert exit_code == 0
        self.result = remove_timings(json.loads(result))
        self.files = read_results(out)

    def assert_repeat_matches(self, out):
        # A fault during the final cleanup leaves committed results, so the command is already finished.
        is_committed = (out / FILE_LIST).exists()
        exit_code, message = run_in_subprocess(self.command, self.model, out)
        if exit_code == 0 or not is_committed:
            assert exit_code == 0, message
            assert remove_timings(json.loads(message[1])) == self.result
        assert read_results(out) == self.files
        assert list(out.parent.iterdir()) == [out]


@pytest.fixture(scope="module", params=COMMAND_OPTIONS)
def uninterrupted_run(request, checkpoints, artifacts, tmp_path_factory):
    models = checkpoints if request.param in ("calibrate", "run") else artifacts
    return UninterruptedRun(request.param, models["llama"], tmp_path_factory.mktemp("expected") / "out")


@pytest.fixture
def mount_point(tmp_path):
    path = tmp_path / "mounted"
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield path
    subprocess.run(["umount", path], check=True)


@pytest.mark.parametrize("seed", range(NUM_TRIALS))
def test_killed_command_resumes_to_the_same_results(seed, uninterrupted_run, tmp_path):
    run = uninterrupted_run
    out = tmp_path / "out"
    fault_index = random.Random(f"{run.command} {seed}").randrange(run.num_file_operations * 9 // 10)
    fault, expected_signal = [(send_sigkill, signal.SIGKILL), (send_sigterm, signal.SIGTERM)][seed % 2]
    exit_code, _ = run_in_subprocess(run.command, run.model, out, fault, fault_index)
    assert exit_code == -expected_signal
    run.assert_repeat_matches(out)


@pytest.mark.parametrize("seed", range(NUM_TRIALS // 2))
def test_command_resumes_after_its_mount_point_fills_up(seed, uninterrupted_run, mount_point):
    run = uninterrupted_run
    fault_index = random.Random(f"{run.command} disk {seed}").randrange(run.num_file_operations // 2)
    exit_code, message = run_in_subprocess(run.command, run.model, mount_point, fill_disk, fault_index)
    assert exit_code == EXIT_OS_ERROR
    assert str(mount_point) in message
    (mount_point / FILLER).unlink()
    run.assert_repeat_matches(mount_point)
