"""MLPerf's SQuAD files and published logs, as distributed."""

import pytest

import octavo
from octavo.language.tokenizer import load_tokenizer
from octavo.mlperf.loadgen.logs import read_detail_log
from octavo.mlperf.tasks import TASKS
from tests.support import real

pytestmark = [real.needs_data, pytest.mark.slow]


def test_squad_dev_has_mlperf_features_and_both_calibration_lists_select_from_them():
    tokenizer = load_tokenizer(real.BERT)
    task = TASKS["bert"].load(real.SQUAD, tokenizer)
    assert len(task.rows) == 10_570
    assert len(task.samples) == 10_833
    assert max(len(sample.tokens) for sample in task.samples) == 384

    feature_indices = (real.DATA / "squad/bert_calibration_features.txt").read_text().split()
    expected = [task.samples[int(index)] for index in feature_indices]
    assert task.select_samples(task.rows, feature_indices, tokenizer, "dev") == expected
    question_ids = (real.DATA / "squad/bert_calibration_qas_ids.txt").read_text().split()
    assert 100 <= len(task.select_samples(task.rows, question_ids, tokenizer, "dev")) < 110


def test_published_detail_logs_match_their_summaries():
    directories = list(real.DATA.glob("mlperf_logs/*/*/performance/run_1"))
    assert directories
    for directory in directories:
        detail_log = read_detail_log(directory)
        assert detail_log.valid
        throughput = f"{detail_log.get_metrics()['samples_per_second']:.2f}"
        assert throughput[:4] in (directory / "mlperf_log_summary.txt").read_text()


def test_truncated_accuracy_log_raises_input_error():
    log_directory = real.DATA / "mlperf_logs/gptj-99/Offline/accuracy"
    with pytest.raises(octavo.InputError, match="truncated"):
        octavo.score(log_directory, benchmark="gptj", data=real.ARTICLES, tokenizer=real.SMOLLM2)
