import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from octavo.mlperf.metrics.rouge import ROUGE_METRICS, compute_f_measures, score_texts

SENTENCES = st.lists(st.lists(st.sampled_from("abcd"), max_size=9), max_size=4)


def join_sentences(sentences):
    return "\n".join(" ".join(words) for words in sentences)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(SENTENCES, SENTENCES)
@pytest.mark.slow
def test_f_measures_match_rouge_score(reference, prediction):
    expected = RougeScorer(list(ROUGE_METRICS)).score(join_sentences(reference), join_sentences(prediction))
    actual = compute_f_measures(reference, prediction)
    assert actual == pytest.approx({name: score.fmeasure for name, score in expected.items()})


@pytest.mark.parametrize(
    ("text", "rouge1", "has_warning"),
    [("Мост откроют весной.", 0, True), ("橋は2027年に開通する。", 100, True), ("The café in Zürich.", 100, False)],
)
def test_non_latin_reference_gets_official_score_and_warning(text, rouge1, has_warning):
    scores = score_texts([text], [text], [1])
    assert scores.metrics["rouge1"] == rouge1
    assert any("ROUGE ignores" in warning for warning in scores.warnings) == has_warning
