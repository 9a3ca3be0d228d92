import json

import pytest

from octavo.errors import InputError
from octavo.mlperf.loadgen.logs import DetailLog, read_accuracy_log, write_accuracy_log
from tests.support.loadgen import create_performance_log


def test_accuracy_log_is_read_completely_or_rejected(tmp_path):
    path = tmp_path / "log.json"
    responses = [b"\x01\x02", b"", b"\xff"]
    write_accuracy_log(path, responses)
    assert [entry.data for entry in read_accuracy_log(path)] == responses
    content = path.read_bytes()
    for length in range(len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            read_accuracy_log(path)


@pytest.mark.parametrize(
    "content",
    [
        None,
        3,
        "data",
        {"data": "00"},
        [[]],
        [{"qsl_idx": 0}],
        [{"qsl_idx": None, "data": ""}],
        [{"qsl_idx": 0, "data": "0"}],
    ],
    ids=json.dumps,
)
def test_other_json_raises_input_error(content, tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="not a LoadGen accuracy log"):
        read_accuracy_log(tmp_path / "log.json")


def test_performance_log_without_result_is_invalid_with_reason():
    log = DetailLog({"effective_test_mode": "PerformanceOnly"}, [])
    assert not log.valid
    assert "no VALID result" in log.problems[0]


def test_logged_error_invalidates_valid_result():
    log = create_performance_log(errors=["duplicate response", "duplicate response"])
    assert not log.valid
    assert log.problems == ["duplicate response"]


def test_metrics_convert_latency_to_milliseconds_and_omit_it_offline():
    values = {"result_samples_per_second": 8, "result_99.00_percentile_latency_ns": 2_500_000}
    assert create_performance_log("Offline", **values).get_metrics() == {"samples_per_second": 8}
    assert create_performance_log("Server", **values).get_metrics()["latency_p99_ms"] == 2.5
