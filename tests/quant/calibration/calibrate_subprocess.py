"""Runs `calibrate` under a memory limit or until it is killed, and prints the growth of the peak RSS."""

import argparse
import json
import os
import resource
import signal
from pathlib import Path

import octavo
from octavo.quant.calibration import writers
from octavo.utils.logging import configure_logging


def read_memory_status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    kibibytes = next(line.split()[1] for line in lines if line.startswith(field))
    return int(kibibytes) * 1024


def kill_after_writing(file_name):
    write_tensors = writers.write_tensors

    def write_and_kill(path, tensors):
        write_tensors(path, tensors)
        if path.name == file_name:
            os.kill(os.getpid(), signal.SIGKILL)

    writers.write_tensors = write_and_kill


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("options", type=json.loads, help="keyword arguments of calibrate")
    parser.add_argument("--kill-after", help="the name of a file that calibration writes")
    parser.add_argument("--memory-budget", type=int, help="bytes that the process may allocate after its imports")
    arguments = parser.parse_args()

    configure_logging()
    calibrate = octavo.calibrate
    octavo.load(arguments.model).tokenize("Loads the tokenizer, whose imports are not part of the measurement.")
    if arguments.kill_after:
        kill_after_writing(arguments.kill_after)
    if arguments.memory_budget:
        limit = read_memory_status("VmData") + arguments.memory_budget
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    initial_rss = read_memory_status("VmRSS")
    calibrate(arguments.model, arguments.out, **arguments.options)
    print(read_memory_status("VmHWM") - initial_rss)


if __name__ == "__main__":
    main()
