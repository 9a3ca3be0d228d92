"""The OpenVINO baseline for encoders on the CPU, quantized to INT8 by NNCF."""

import os
import warnings
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from octavo.perf.random_model import create_transformers_model
from octavo.perf.timing import measure_median_seconds
from octavo.perf.transformers_baseline import CPU_SAMPLE_COUNT
from octavo.perf.workloads import Workload

CALIBRATION_SAMPLE_COUNT = 16
PERFORMANCE_HINTS = ("LATENCY", "THROUGHPUT")
# OpenVINO and NNCF report usage to Intel by default. Releases without the opt-out variable send nothing in CI.
TELEMETRY_OPT_OUT = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}


def is_installed() -> bool:
    return find_spec("openvino") is not None and find_spec("nncf") is not None


@mock.patch.dict(os.environ, TELEMETRY_OPT_OUT)
def measure_openvino(workload: Workload, repeats: int) -> float:
    """Return samples per second on unpadded inputs, under the faster of OpenVINO's two performance hints."""
    import nncf
    import openvino

    model = create_transformers_model(workload.config, torch.device("cpu"), torch.float32)
    samples = workload.create_samples(CPU_SAMPLE_COUNT)
    inputs = [{"input_ids": np.array([sample.tokens])} for sample in samples]
    with warnings.catch_warnings(action="ignore"):  # TorchScript's tracer warns about transformers' control flow
        float_graph = openvino.convert_model(model, example_input={"input_ids": torch.tensor([samples[0].tokens])})
    quantized_graph = nncf.quantize(
        float_graph,
        nncf.Dataset(inputs[:CALIBRATION_SAMPLE_COUNT]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=CALIBRATION_SAMPLE_COUNT,
    )

    def measure_with_hint(hint: str) -> float:
        options = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        queue = openvino.AsyncInferQueue(openvino.compile_model(quantized_graph, "CPU", options))

        def run_samples() -> None:
            for sample_inputs in inputs:
                queue.start_async(sample_inputs)
            queue.wait_all()

        run_samples()
        return len(inputs) / measure_median_seconds(run_samples, repeats)

    return max(measure_with_hint(hint) for hint in PERFORMANCE_HINTS)
