"""The benchmark workloads: a model's shapes, prompt lengths like those of MLPerf's data, and a scenario."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from octavo.generators.generator import BatchingConfig
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.search import Decoding
from octavo.mlperf import benchmarks
from octavo.ops.step import Sample
from octavo.perf import model_configs
from octavo.runtime.quantize import RecipeSource

CROSS_ENTROPY = "cross-entropy"  # the one workload that is not a model
SAMPLES_PER_SECOND = "samples/s"
TOKENS_PER_SECOND = "tokens/s"
DECODE_TOKENS_PER_SECOND = "decode tokens/s"  # excludes the time to the first token

MIN_PROMPT_LENGTH = 8
MAX_SAMPLE_COUNT = 4096
MAX_TOTAL_PROMPT_TOKENS = 2_000_000


class LogNormalLengths(NamedTuple):
    mean: int
    sigma: float
    maximum: int

    @classmethod
    def create_constant(cls, length: int) -> "LogNormalLengths":
        return cls(mean=length, sigma=0, maximum=length)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        lengths = rng.lognormal(np.log(self.mean) - self.sigma**2 / 2, self.sigma, count)
        return lengths.round().clip(MIN_PROMPT_LENGTH, self.maximum).astype(int)


class EmpiricalLengths(NamedTuple):
    """A real data set's lengths, as the mean length within each of its equal-sized quantile bins."""

    bin_means: tuple[int, ...]

    @property
    def mean(self) -> int:
        return round(np.mean(self.bin_means))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.resize(rng.permutation(self.bin_means), count)


class BaselineConfig(NamedTuple):
    """The settings at which transformers is fastest for a workload."""

    batch_size: int
    compile: bool = True


@dataclass(frozen=True, kw_only=True)
class Workload:
    config: model_configs.ModelConfig
    benchmark: benchmarks.Benchmark
    lengths: LogNormalLengths | EmpiricalLengths
    decoding: Decoding | None  # None for an encoder. It has no stop id, so every completion has the full length.
    unit: str
    baseline: BaselineConfig | None
    scenario: str = "Offline"
    recipe: RecipeSource = "default"
    batching: BatchingConfig = field(default_factory=BatchingConfig)
    query_count_multiple: int | None = None  # keeps the last batch of a timed run full
    device_type: str = "cuda"

    def create_samples(self, count: int | None = None, seed: int = 0) -> list[Sample]:
        """Return prompts of random tokens. The default count is that of a timed run's sample library."""
        rng = np.random.default_rng(seed)
        count = count or min(MAX_SAMPLE_COUNT, MAX_TOTAL_PROMPT_TOKENS // self.lengths.mean)
        lengths: list[int] = self.lengths.draw(count, rng).tolist()
        return [Sample(rng.integers(self.config["vocab_size"], size=length).tolist()) for length in lengths]


def _limit_batch_size(workload: Workload, batch_size: int, *, compile: bool = True) -> Workload:
    """Return `workload` with at most `batch_size` running sequences, for Octavo and for the baseline."""
    return replace(
        workload, batching=BatchingConfig(sequences=batch_size), baseline=BaselineConfig(batch_size, compile=compile)
    )


_BERT = Workload(
    config=model_configs.BERT_LARGE,
    benchmark=benchmarks.BERT,
    lengths=LogNormalLengths(mean=171, sigma=0.36, maximum=384),
    decoding=None,
    unit=SAMPLES_PER_SECOND,
    baseline=BaselineConfig(128),
)
_GPTJ = Workload(
    config=model_configs.GPTJ_6B,
    benchmark=benchmarks.GPTJ,
    lengths=LogNormalLengths(mean=880, sigma=0.47, maximum=1919),
    # The mean summary has 69 tokens, and beam search continues past its best hypothesis.
    decoding=Decoding(max_new_tokens=80, beams=4),
    unit=SAMPLES_PER_SECOND,
    baseline=BaselineConfig(16, compile=False),
)
_LLAMA_8B = Workload(
    config=model_configs.LLAMA_3_1_8B,
    benchmark=benchmarks.LLAMA3_8B,
    lengths=LogNormalLengths(mean=870, sigma=0.5, maximum=2540),
    decoding=Decoding(max_new_tokens=128),
    unit=TOKENS_PER_SECOND,
    baseline=BaselineConfig(128),
)
_LLAMA_8B_SINGLE = replace(_limit_batch_size(_LLAMA_8B, 1), scenario="SingleStream", unit=DECODE_TOKENS_PER_SECOND)
_LLAMA_70B = Workload(  # fits on one H200 only once quantized, so it has no baseline
    config=model_configs.LLAMA_2_70B,
    benchmark=benchmarks.LLAMA2_70B,
    lengths=LogNormalLengths(mean=220, sigma=0.7, maximum=1024),
    decoding=Decoding(max_new_tokens=294),
    unit=TOKENS_PER_SECOND,
    baseline=None,
    query_count_multiple=2048,
)
_SMOLLM2_CPU = replace(
    _LLAMA_8B,
    config=model_configs.SMOLLM2_135M,
    lengths=LogNormalLengths.create_constant(500),
    decoding=Decoding(max_new_tokens=64),
    device_type="cpu",
)
_SAMPLING = SamplingParams(temperature=0.6, top_p=0.9, seed=0)  # Llama 3.1's generation config
# The format of the `w4a16` recipe. Round-to-nearest gives the same kernels as GPTQ, in far less calibration time.
_W4A16_RECIPE = {
    "linear": {"format": "int4", "group_size": 64, "weight_zero_point": True},
    "attention": {"format": "float"},
}
_SQUAD_DEV_LENGTHS = EmpiricalLengths((73, 107, 121, 130, 136, 144, 151, 160, 169, 179, 190, 202, 218, 243, 279, 355))

WORKLOADS = {
    "bert-large": _BERT,
    "gptj-6b": _GPTJ,
    "llama-8b": _LLAMA_8B,
    "llama-8b-server": replace(_LLAMA_8B, scenario="Server", baseline=None),
    "llama-8b-single": _LLAMA_8B_SINGLE,
    "llama-70b": _LLAMA_70B,
    "bert-large-cpu": replace(
        _BERT, lengths=_SQUAD_DEV_LENGTHS, baseline=BaselineConfig(1, compile=False), device_type="cpu"
    ),
    "smollm2-cpu": replace(_limit_batch_size(_SMOLLM2_CPU, 16, compile=False), query_count_multiple=16),
    "smollm2-cpu-single": _limit_batch_size(_SMOLLM2_CPU, 1, compile=False),
    # The kernels were not tuned for the workloads below.
    "llama-8b-batch-8": _limit_batch_size(_LLAMA_8B, 8),
    "llama-8b-batch-64": _limit_batch_size(_LLAMA_8B, 64),
    "llama-8b-short": replace(_LLAMA_8B, lengths=LogNormalLengths.create_constant(16), baseline=BaselineConfig(512)),
    "llama-8b-long": replace(
        _LLAMA_8B, lengths=LogNormalLengths.create_constant(16000), baseline=BaselineConfig(4, compile=False)
    ),
    "llama-8b-preallocated": replace(_LLAMA_8B, batching=BatchingConfig(cache="preallocated")),
    "llama-8b-static": replace(_LLAMA_8B, recipe="static"),
    "llama-8b-fp8": replace(_LLAMA_8B, recipe="fp8"),
    "llama-8b-w4a16-single": replace(_LLAMA_8B_SINGLE, recipe=_W4A16_RECIPE),
    "llama-8b-w4a16-batch-8": replace(_limit_batch_size(_LLAMA_8B, 8), recipe=_W4A16_RECIPE),
    "llama-8b-sampling": replace(_LLAMA_8B, decoding=Decoding(max_new_tokens=128, sampling=_SAMPLING), baseline=None),
    "qwen3-8b": replace(_LLAMA_8B, config=model_configs.QWEN3_8B),
    "llama-1b": replace(_LLAMA_8B, config=model_configs.LLAMA_3_2_1B, baseline=BaselineConfig(256)),
    "smollm2": replace(_LLAMA_8B, config=model_configs.SMOLLM2_135M, baseline=BaselineConfig(512)),
    "bert-large-single": replace(
        _BERT, scenario="SingleStream", batching=BatchingConfig(step_tokens=512), baseline=BaselineConfig(1)
    ),
}
