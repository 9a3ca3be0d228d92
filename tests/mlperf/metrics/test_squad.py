import re

import pytest

from octavo.mlperf.metrics.squad import score_answers

CHECKER_F1_PATTERN = r"^{[\"\']exact_match[\"\']\:\s*[\d\.]+,\s*[\"\']f1[\"\']\:\s*([\d\.]+)}"


@pytest.mark.parametrize(
    ("prediction", "references", "exact_match", "f1"),
    [
        ("The  Bridge,", ["a pier", "bridge"], 100, 100),
        ("8.2 million", ["82 million pounds"], 0, 80),
        ("pier pier pier", ["old pier", "pier pier"], 0, 80),
        ("another", ["other"], 0, 0),
        ("the", ["a"], 100, 0),  # SQuAD v1.1 gives two empty answers an F1 of 0
    ],
)
def test_exact_match_and_f1_match_worked_examples(prediction, references, exact_match, f1):
    assert score_answers([prediction], [references]).metrics == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_accuracy_text_matches_submission_checker_pattern():
    text = score_answers(["old pier"], [["pier"]]).format_accuracy_text()
    assert float(re.match(CHECKER_F1_PATTERN, text)[1]) == pytest.approx(200 / 3)
