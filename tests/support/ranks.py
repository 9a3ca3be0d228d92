"""Running a program under torchrun, on the loopback interface only."""

import os
import subprocess
import sys

TIMEOUT_SECONDS = 300


def run_on_two_ranks(*arguments):
    """Run torchrun with `arguments` (a script or `-m MODULE`, then its options), and capture standard output."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        *arguments,
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.run(command, stdout=subprocess.PIPE, env=environment, timeout=TIMEOUT_SECONDS)
