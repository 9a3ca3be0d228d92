"""The MLPerf Inference benchmarks, and their status in the targeted round. Latency limits are built into LoadGen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from octavo.errors import require_choice

ROUND = "v6.1"  # LoadGen has this round's seeds built in
SCENARIOS = ("Offline", "Server", "SingleStream", "Interactive")
SYSTEM_TYPES = ("datacenter", "edge")
ACCURACY_TARGETS = {"99": 0.99, "99.9": 0.999}  # fractions of the reference scores
OFFICIAL_DURATION_SECONDS = 600

REQUIRED_SCENARIOS = {"datacenter": ("Offline", "Server"), "edge": ("Offline", "SingleStream")}
ALTERNATIVE_SCENARIOS = {"Server": "Interactive"}  # a submission needs at least one of the pair


@dataclass(frozen=True)
class LengthBound:
    """The permitted output length, as ratios to the reference model's value of `metric`."""

    metric: str
    reference: float
    min_ratio: float = 0.9
    max_ratio: float = 1.1


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One of MLPerf's benchmarks, or a task of Octavo's own that runs through LoadGen.

    Attributes:
        loadgen_name: The model name in mlperf.conf and user.conf.
        sample_count: The number of LoadGen samples in the full data set.
        reference_scores: The reference model's gated scores on the full data set.
        response_dtype: The NumPy dtype of a response's bytes.
        scenarios: The scenarios for which LoadGen has settings, including those that the round lacks.
        system_type: The suite that has the benchmark in `ROUND`, or None if it is retired.
        submission_names: The directory name in a submission, for each accuracy target of `ROUND`.
        edge_variant: The name of the benchmark that replaces this one on an edge system.
        calibration_list_hashes: `hash_value` of the sorted ids of each of MLPerf's calibration lists.
        calibration_file_name: The name under which MLPerf distributes the calibration rows.
        quality_metrics: The gated metrics of a task that has no `reference_scores`.
    """

    name: str
    loadgen_name: str
    sample_count: int
    reference_scores: Mapping[str, float]
    response_dtype: str
    length_bound: LengthBound | None = None
    uses_token_latencies: bool = False
    scenarios: tuple[str, ...] = ("Offline", "Server", "SingleStream")
    compliance_test: str | None = None
    last_round: str = ROUND
    system_type: str | None = None
    submission_names: Mapping[str, str] = field(default_factory=dict)
    edge_variant: str | None = None
    calibration_list_hashes: tuple[str, ...] = ()
    calibration_file_name: str | None = None
    quality_metrics: tuple[str, ...] = ()

    @property
    def is_mlperf(self) -> bool:
        return bool(self.reference_scores)

    @property
    def gated_metrics(self) -> list[str]:
        """The metrics that an accuracy target bounds."""
        length_metrics = [self.length_bound.metric] if self.length_bound else []
        return [*self.reference_scores, *self.quality_metrics, *length_metrics]

    @property
    def round_scenarios(self) -> list[str]:
        """The scenarios that the closed division of `ROUND` accepts."""
        required = REQUIRED_SCENARIOS[self.system_type] if self.system_type else ()
        alternatives = [ALTERNATIVE_SCENARIOS[name] for name in required if name in ALTERNATIVE_SCENARIOS]
        return [*required, *alternatives]


_SQUAD_QUESTION_LIST_HASH = "8b2dc4842ea5792833851ec1ef4009a5"  # bert_calibration_qas_ids.txt
_SQUAD_FEATURE_LIST_HASH = "30a55177606a85dfcad893a48acde266"  # bert_calibration_features.txt
_CNN_DAILYMAIL_LIST_HASH = "3dea0210fd965e2544f360934e3414e1"  # calibration-list.txt
_CNN_DAILYMAIL_FILE_NAME = "cnn_dailymail_calibration.json"

BERT = Benchmark(
    name="bert",
    loadgen_name="bert",
    sample_count=10_833,
    reference_scores={"f1": 90.874},
    response_dtype="float32",
    compliance_test="TEST01",
    system_type="edge",
    submission_names={"99": "bert-99", "99.9": "bert-99.9"},
    calibration_list_hashes=(_SQUAD_QUESTION_LIST_HASH, _SQUAD_FEATURE_LIST_HASH),
)
GPTJ = Benchmark(
    name="gptj",
    loadgen_name="gptj",
    sample_count=13_368,
    reference_scores={"rouge1": 42.9865, "rouge2": 20.1235, "rougeL": 29.9881},
    response_dtype="int64",
    length_bound=LengthBound("gen_len", 4_016_878, max_ratio=math.inf),
    last_round="v5.0",
    calibration_list_hashes=(_CNN_DAILYMAIL_LIST_HASH,),
    calibration_file_name=_CNN_DAILYMAIL_FILE_NAME,
)
LLAMA2_70B = Benchmark(
    name="llama2-70b",
    loadgen_name="llama2-70b",
    sample_count=24_576,
    reference_scores={"rouge1": 44.4312, "rouge2": 22.0352, "rougeL": 28.6162},
    response_dtype="int32",
    length_bound=LengthBound("tokens_per_sample", 294.45),
    uses_token_latencies=True,
    scenarios=SCENARIOS,
    compliance_test="TEST06",
    system_type="datacenter",
    submission_names={"99.9": "llama2-70b-99.9"},
    calibration_file_name="open_orca_gpt4_tokenized_llama.calibration_1000.pkl",
)
LLAMA3_8B = Benchmark(
    name="llama3.1-8b",
    loadgen_name="llama3_1-8b",
    sample_count=13_368,
    reference_scores={"rouge1": 38.7792, "rouge2": 15.9075, "rougeL": 24.4957, "rougeLsum": 35.793},
    response_dtype="int32",
    length_bound=LengthBound("gen_len", 8_167_644),
    uses_token_latencies=True,
    scenarios=SCENARIOS,
    compliance_test="TEST06",
    system_type="datacenter",
    submission_names={"99": "llama3.1-8b"},
    edge_variant="llama3.1-8b-edge",
    calibration_list_hashes=(_CNN_DAILYMAIL_LIST_HASH,),
    calibration_file_name=_CNN_DAILYMAIL_FILE_NAME,
)
LLAMA3_8B_EDGE = replace(
    LLAMA3_8B,
    name="llama3.1-8b-edge",
    loadgen_name="llama3_1-8b-edge",
    sample_count=5_000,
    reference_scores={"rouge1": 39.06, "rouge2": 16.1147, "rougeL": 24.6375, "rougeLsum": 36.124},
    length_bound=LengthBound("gen_len", 3_051_113),
    scenarios=("Offline", "SingleStream"),
    system_type="edge",
    submission_names={"99": "llama3.1-8b-edge"},
    edge_variant=None,
)

# Tasks on the user's own data. Each runs with the LoadGen settings of the MLPerf benchmark that is closest to it.
CUSTOM = Benchmark(
    name="custom",
    loadgen_name=LLAMA3_8B.loadgen_name,
    sample_count=0,
    reference_scores={},
    response_dtype="int32",
    uses_token_latencies=True,
    scenarios=SCENARIOS,
    quality_metrics=("rouge1", "rougeL"),  # exact match is 0 for long references, and ROUGE-2 for one-word ones
)
SENTENCE_EMBEDDING = Benchmark(
    name="sentence-embedding",
    loadgen_name=BERT.loadgen_name,
    sample_count=0,
    reference_scores={},
    response_dtype="float32",
)
SEQUENCE_CLASSIFICATION = replace(SENTENCE_EMBEDDING, name="sequence-classification", quality_metrics=("accuracy",))
TOKEN_CLASSIFICATION = replace(SEQUENCE_CLASSIFICATION, name="token-classification")


def parse_scenario(name: str) -> str:
    """Return the entry of `SCENARIOS` that equals `name`, ignoring letter case, hyphens and underscores."""
    scenarios = {scenario.lower(): scenario for scenario in SCENARIOS}
    normalized_name = str(name).lower().replace("-", "").replace("_", "")
    scenario = scenarios.get(normalized_name, name)
    require_choice("scenario", scenario, SCENARIOS)
    return scenario
