import itertools
import random

import mlperf_loadgen
import pytest

from octavo.errors import InputError
from octavo.mlperf import benchmarks
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.loadgen.user_conf import KEYS, read_user_conf, select_overrides


@pytest.fixture
def read_overrides(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "typed.conf").write_bytes(text.encode(encoding))
        return select_overrides(read_user_conf(tmp_path / "typed.conf"), "llama3_1-8b", "Server")

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("convert_case", [str.lower, str.upper])
def test_written_settings_survive_retyping(encoding, newline, convert_case, read_overrides, tmp_path):
    rng = random.Random(0)
    overrides = {key: rng.randrange(10**9) / 8 for key in KEYS} | {"accuracy_log_rng_seed": 2**64 - 1}
    LoadGenSettings(benchmarks.LLAMA3_8B, "Server", overrides=overrides).write_conf_files(tmp_path)
    lines = (tmp_path / "user.conf").read_text().splitlines()
    retyped_lines = [f" {convert_case(line).replace(' = ', '=')}\t# comment" for line in lines]
    assert read_overrides(newline.join(["", *retyped_lines, "bert.*.target_qps = '3'"]), encoding) == overrides


def test_precedence_matches_loadgen(read_overrides, tmp_path):
    prefixes = ["*.*", "llama3_1-8b.*", "*.Server", "llama3_1-8b.Server", "bert.Server", "*.Offline"]
    for first, second in itertools.permutations(prefixes, 2):
        overrides = read_overrides(f"{first}.target_qps = 2\n{second}.target_qps = 3\n")
        expected = mlperf_loadgen.TestSettings()
        expected.FromConfig(str(tmp_path / "typed.conf"), "llama3_1-8b", "Server", 2)
        assert overrides.get("target_qps", 1) == expected.server_target_qps


@pytest.mark.parametrize(
    ("text", "expected"), [("1e3", 1000), (".5", 0.5), ("+2.", 2), ("0x10", 16), ('"7"', 7), ("007", 7)]
)
def test_number_formats_are_parsed(text, expected, read_overrides):
    assert read_overrides(f"llama3.1-8b.Server.target_qps = {text}") == {"target_qps": expected}


@pytest.mark.parametrize(
    ("line", "expected_warning"),
    [
        ("*.*.performance_sample_count = 2", "performance_sample_count"),
        ("*.*.qsl_rng_seed = 16159082839903944936", "qsl_rng_seed"),
        ("*.Servr.target_qps = 1", "servr"),
        ("*.*.mode = 2", "--mode"),
        ("*.*.accuracy_sample_count_override = 2", "--samples"),
        ("target_qps = 1", "model.scenario.key"),
        ("*.*.target_qps =", "model.scenario.key"),
        ("[settings]", "model.scenario.key"),
    ],
)
def test_line_that_loadgen_accepts_is_ignored_with_warning(line, expected_warning, read_overrides, caplog):
    assert read_overrides(f"*.*.min_duration = 5\n{line}") == {"min_duration": 5}
    assert "line 2 of" in caplog.text
    assert expected_warning in caplog.text


@pytest.mark.parametrize(
    "value", ["1,5", "1 000", "1e", "--1", "fast", "-1", "nan", "inf", "1e30", "1" * 10**6], ids=lambda value: value[:8]
)
def test_invalid_value_raises_input_error_with_line_number(value, read_overrides):
    with pytest.raises(InputError, match="line 2 of") as error:
        read_overrides(f"# rates\n*.*.target_qps = {value}")
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    ("scenario", "overrides", "message"),
    [
        ("Server", {"target_qps": 0}, "greater than 0"),
        ("SingleStream", {"target_latency": 0}, "greater than 0"),
        ("SingleStream", {"target_latency": 1e-9}, "the limit is"),
        ("Offline", {"target_qps": 1e12}, "the limit is"),
        ("Offline", {"min_query_count": 10**12}, "the limit is"),
    ],
)
def test_settings_that_would_hang_loadgen_raise_input_error(scenario, overrides, message):
    with pytest.raises(InputError, match=message):
        LoadGenSettings(benchmarks.BERT, scenario, overrides=overrides).validate()
