"""Compares the throughput of `octavo serve` under concurrent clients with that of the offline generator.

Usage: python -m scripts.time_server MODEL DATA [--clients N] [--requests N] [--repeats N]

DATA is a JSON list of rows with an `input` text. The clients use the `openai` package, on the same machine.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openai import AsyncOpenAI

import octavo

PROMPT_WORDS = 80
MAX_NEW_TOKENS = 64


@contextmanager
def start_server(model: str, num_sequences: int) -> Iterator[str]:
    """Yield the server's base URL, from its log."""
    command = [sys.executable, "-m", "octavo", "serve", model, "--port", "0", "--sequences", str(num_sequences)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            yield next(line.split()[-1] for line in process.stderr if "http://" in line)
        finally:
            process.terminate()
            process.communicate()


async def send_requests(url: str, prompts: list[str], num_clients: int, stream: bool) -> int:
    """Send each client's next request when its last one has finished. Returns the number of generated tokens."""
    remaining_prompts = iter(prompts)

    async def run_client(client: AsyncOpenAI) -> int:
        num_tokens = 0
        for prompt in remaining_prompts:
            request = {"model": "", "prompt": prompt, "max_tokens": MAX_NEW_TOKENS, "temperature": 0}
            if stream:
                chunks = await client.completions.create(**request, stream=True, stream_options={"include_usage": True})
                response = [chunk async for chunk in chunks][-1]
            else:
                response = await client.completions.create(**request)
            num_tokens += response.usage.completion_tokens
        return num_tokens

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        return sum(await asyncio.gather(*(run_client(client) for _ in range(num_clients))))


def generate_offline(model: octavo.Model, prompts: list[str], num_sequences: int) -> int:
    result = model.generate(prompts, max_new_tokens=MAX_NEW_TOKENS, sequences=num_sequences)
    return sum(len(output["tokens"]) for output in result["outputs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    rows = json.loads(options.data.read_text())[: options.requests]
    prompts = [" ".join(row["input"].split()[:PROMPT_WORDS]) for row in rows]
    model = octavo.load(options.model)
    model.generate("warm-up", max_new_tokens=2)
    throughputs = defaultdict(list)
    with start_server(options.model, options.clients) as url:
        workloads = {
            "offline": lambda: generate_offline(model, prompts, options.clients),
            "server": lambda: asyncio.run(send_requests(url, prompts, options.clients, stream=False)),
            "server, streaming": lambda: asyncio.run(send_requests(url, prompts, options.clients, stream=True)),
        }
        for _ in range(options.repeats):
            for name, run_workload in workloads.items():
                start_time = time.perf_counter()
                num_tokens = run_workload()
                throughputs[name].append(num_tokens / (time.perf_counter() - start_time))
    offline_throughput = statistics.median(throughputs["offline"])
    for name, values in throughputs.items():
        median = statistics.median(values)
        print(
            f"{name}: {median:.1f} tokens/s ({min(values):.1f} to {max(values):.1f}), {median / offline_throughput:.0%}"
        )


if __name__ == "__main__":
    main()
