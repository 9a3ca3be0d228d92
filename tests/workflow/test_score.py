import re
from pathlib import Path

import nltk
import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

import octavo
from octavo.mlperf.loadgen.logs import write_accuracy_log
from octavo.mlperf.tasks import TASKS
from tests import tiny

TOKENIZER = tiny.build_tokenizer(True)
ROWS = [
    {"input": "x", "output": "The bridge reopened. Repairs cost more."},
    {"input": "y", "output": "Whales were freed."},
]
PREDICTIONS = ["Repairs cost a lot.  The bridges reopen.", "A whale was freed."]
METRIC_PATH = str(Path(__file__).parents[1] / "mlperf" / "metrics" / "longer_predictions.py")


def score_completions(directory, completions, log_dtype="int32", **options):
    write_accuracy_log(directory / "log.json", [np.array(tokens, log_dtype).tobytes() for tokens in completions])
    return octavo.score(directory / "log.json", benchmark="gptj", data=ROWS, tokenizer=TOKENIZER, **options)


def split_sentences(text):
    return re.split(r"(?<=\.) +", text)


@pytest.mark.parametrize("log_dtype", ["int32", "int64"])
def test_scores_match_rouge_score_and_submission_checker_patterns(log_dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(nltk, "sent_tokenize", split_sentences)
    completions = [[*tokens, TOKENIZER.eos_token_id] for tokens in TOKENIZER(PREDICTIONS).input_ids]
    result = score_completions(tmp_path, completions, log_dtype)

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    expected_scores = [
        scorer.score("\n".join(split_sentences(row["output"])), "\n".join(split_sentences(prediction)))
        for row, prediction in zip(ROWS, PREDICTIONS)
    ]
    accuracy_text = (tmp_path / "accuracy.txt").read_text()
    for name in scorer.rouge_types:
        assert result[name] == round(np.mean([scores[name].fmeasure for scores in expected_scores]) * 100, 4)
        assert float(re.search(rf"^.*'{name}':\s+'?([\d.]+)'?.*", accuracy_text, re.MULTILINE)[1]) == result[name]
    assert result["rougeLsum"] > result["rougeL"]
    assert int(re.search(r"'gen_len':\s([\d.]+)", accuracy_text)[1]) == len("".join(PREDICTIONS)) - 1
    assert (result["data"], result["template"], result["warnings"]) == ("in-memory data", "gptj", [])


def test_missing_punkt_is_reported_before_and_after_scoring(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    nltk.tokenize._get_punkt_tokenizer.cache_clear()
    assert set(TASKS["gptj"].get_unavailable_metrics()) == {"rougeLsum", "gen_len"}
    assert TASKS["bert"].get_unavailable_metrics() == {}
    result = score_completions(tmp_path, TOKENIZER([row["output"] for row in ROWS]).input_ids)
    assert result["rougeL"] == 100
    assert not {"rougeLsum", "gen_len"} & result.keys()
    assert "punkt_tab" in result["warnings"][0]


@pytest.mark.parametrize(
    ("completions", "options", "message"),
    [
        ([[5, 6]], {}, "1 of 2 samples are missing"),
        ([[5], [6], [7]], {}, "sample 2, but the data has 2"),
        ([[5], [tiny.VOCAB_SIZE + 1]], {}, "outside the vocabulary"),
        ([[5, 6], [7, 8]], {"dtype": "int64"}, "outside the vocabulary"),
        ([[5, 6], [7, 8]], {"dtype": "int32", "log_dtype": "int64"}, "its ids are int64"),
        ([[5], [6]], {"samples": 1.5}, "samples must be an integer"),
    ],
)
def test_invalid_log_or_option_raises_input_error(completions, options, message, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        score_completions(tmp_path, completions, **options)


def test_existing_accuracy_file_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "accuracy.txt"
    path.write_text("original")
    assert score_completions(tmp_path, [[5], [6]])["written"] is None
    with pytest.raises(octavo.InputError, match="already exists"):
        score_completions(tmp_path, [[5], [6]], out=path)
    assert path.read_text() == "original"
    assert score_completions(tmp_path, [[5], [6]], overwrite=True)["written"] == str(path)
    assert "rouge1" in path.read_text()


@pytest.mark.slow
def test_evaluate_metric_is_added_to_result(tmp_path):
    result = score_completions(tmp_path, TOKENIZER(["no", PREDICTIONS[0]]).input_ids, metrics=[METRIC_PATH])
    assert result[METRIC_PATH] == {"count": 1}
