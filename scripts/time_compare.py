"""Times `octavo compare` against one `octavo run` per recipe, each as its own process.

Options that this script does not know, such as `--samples 4`, go to both commands. Run it twice: the first time
includes compiling.

Usage: python -m scripts.time_compare [--model MODEL] [--recipes A,B,...] [OPTION...]
"""

import argparse
import subprocess
import sys
import tempfile
import time


def time_command(*arguments):
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "octavo", *arguments, "--out", output_directory]
        start_time = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
    if process.returncode not in (0, 1):  # 1 is a failed verdict
        sys.exit(process.stderr)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipes", default="best,default,fp8,nvfp4")
    options, other_options = parser.parse_known_args()
    shared_arguments = [options.model, "--data", "sample", *other_options]

    compare_seconds = time_command("compare", *shared_arguments, "--recipes", options.recipes)
    print(f"compare: {compare_seconds:.1f} s", flush=True)
    total_run_seconds = 0
    for recipe in options.recipes.split(","):
        run_seconds = time_command("run", *shared_arguments, "--recipe", recipe)
        print(f"run --recipe {recipe}: {run_seconds:.1f} s", flush=True)
        total_run_seconds += run_seconds
    print(f"compare takes {compare_seconds / total_run_seconds:.0%} of the time of the runs")


if __name__ == "__main__":
    main()
