"""The `octavo` command, except that the process which starts shard 3 kills itself."""

import os
import signal

from octavo.cli import main
from octavo.workflow.common.benchmark_job import BenchmarkJob

LAST_SHARD_INDEX = 3
run_accuracy = BenchmarkJob.run_accuracy


def run_accuracy_or_kill(job, settings, directory, sample_slice):
    if sample_slice.start == LAST_SHARD_INDEX:
        os.kill(os.getpid(), signal.SIGKILL)
    run_accuracy(job, settings, directory, sample_slice)


if __name__ == "__main__":
    BenchmarkJob.run_accuracy = run_accuracy_or_kill
    main()
