"""SQuAD preprocessing and answer extraction, against the tokenizers library's windows and offsets."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from octavo import InputError
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from octavo.data.answers import align_numeric_answer
from octavo.mlperf.tasks.squad import SquadTask
from octavo.mlperf.tasks.squad_features import create_features
from tests import tiny
from tests.support import real

TOKENIZER = tiny.build_tokenizer(False)
# MLPerf aligns an answer with its context by searching for its text, so it equals the span's character offsets
# only for distinct words without [UNK].
WORDS = [
    word
    for word in dict.fromkeys(read_corpus(SAMPLE_DIRECTORY / "articles.jsonl").split())
    if TOKENIZER.unk_token not in TOKENIZER.tokenize(word)
]


def encode_reference_windows(question, context):
    """Return the tokenizers library's overflowing windows. Its `stride` is their overlap."""
    tokenizer = Tokenizer.from_str(TOKENIZER.backend_tokenizer.to_str())
    question_encoding = tokenizer.encode(question, add_special_tokens=False)
    question_encoding.truncate(64)
    capacity = 384 - len(question_encoding) - 3
    context_encoding = tokenizer.encode(context, add_special_tokens=False)
    context_encoding.truncate(capacity, stride=capacity - 128)
    return question_encoding.ids, [context_encoding, *context_encoding.overflowing]


def find_reference_answer(context, windows, first_position, logits):
    """Search all candidate pairs, and slice `context` by character offsets."""
    best_context = {}
    for window_index, window in enumerate(windows):
        for index, offset in enumerate(window.offsets):
            score = min(index, len(window) - 1 - index) + 0.01 * len(window)
            best_context[offset] = max(best_context.get(offset, (-1, 0)), (score, -window_index))
    candidates = []
    for window_index, (window, window_logits) in enumerate(zip(windows, logits)):
        for start in np.argsort(window_logits[:, 0])[-20:] - first_position:
            for end in np.argsort(window_logits[:, 1])[-20:] - first_position:
                is_valid = 0 <= start <= end < min(len(window), start + 30)
                if is_valid and best_context[window.offsets[start]][1] == -window_index:
                    score = window_logits[start + first_position, 0] + window_logits[end + first_position, 1]
                    candidates.append((score, context[window.offsets[start][0] : window.offsets[end][1]]))
    return max(candidates)[1] if candidates else "empty"


@pytest.mark.parametrize("seed", range(20))
def test_features_and_answers_match_offset_based_reference(seed):
    generator = random.Random(seed)
    question = " ".join(generator.sample(WORDS, generator.randint(1, 70)))
    context = " ".join(generator.sample(WORDS, generator.randint(5, 600)))
    task = SquadTask.load([{"context": context, "question": question, "answer": "a"}], TOKENIZER)

    question_tokens, windows = encode_reference_windows(question, context)
    first_segment = [TOKENIZER.cls_token_id, *question_tokens, TOKENIZER.sep_token_id]
    expected_samples = [
        ([*first_segment, *window.ids, TOKENIZER.sep_token_id], len(first_segment)) for window in windows
    ]
    assert task.samples == expected_samples

    logits = np.random.default_rng(seed).standard_normal((len(windows), 384, 2), np.float32)
    predictions = task.score([window_logits.tobytes() for window_logits in logits]).predictions
    assert predictions == [find_reference_answer(context, windows, len(first_segment), logits)]


@pytest.mark.parametrize(
    ("word_count", "window_starts", "first_max_context_tokens"),
    [(380, [0], [0]), (508, [0, 128], [0, 254]), (509, [0, 128, 256], [0, 254, 508])],
)
def test_each_token_has_max_context_in_exactly_one_window(word_count, window_starts, first_max_context_tokens):
    features = create_features(["bridge"], ["the " * word_count], TOKENIZER)[0]
    max_context_tokens = [list(filter(feature.is_max_context, feature.window)) for feature in features]
    assert [feature.window.start for feature in features] == window_starts
    assert [tokens[0] for tokens in max_context_tokens] == first_max_context_tokens
    assert [token for tokens in max_context_tokens for token in tokens] == list(range(word_count))


def test_answer_is_best_valid_span_in_original_spelling():
    row = {"context": "It fell on Café  Qux-land, then rose.", "question": "Where?", "output": "x"}
    task = SquadTask.load([row], TOKENIZER)
    tokens = TOKENIZER.convert_ids_to_tokens(task.samples[0].tokens)
    logits = np.zeros((len(tokens), 2), np.float32)
    logits[tokens.index("c"), 0] = 5
    logits[tokens.index("##x"), 1] = 5
    logits[1] = 9  # in the question
    logits[tokens.index("it")] = (-20, 9)  # an end before the best start
    assert task.score([logits.tobytes()]).predictions == ["Café Qux"]
    assert task.score([logits[:1].tobytes()]).predictions == ["empty"]


@pytest.mark.parametrize("answer", [1990.0, "1990.0", 1990])
def test_numeric_answer_matches_span(answer):
    task = SquadTask.load([{"context": "1990 was the year", "question": "when", "answer": answer}], TOKENIZER)
    sample = task.samples[0]
    logits = np.zeros((len(sample.tokens), 2), np.float32)
    logits[sample.second_segment, 0] = 5
    logits[sample.second_segment + len(TOKENIZER.tokenize("1990")) - 1, 1] = 5
    assert task.score([logits.tobytes()]).metrics == {"exact_match": 100, "f1": 100}


def test_unanswerable_question_is_rejected_on_load_only_if_references_are_required(tmp_path):
    questions = [
        {"id": "q-built", "question": "who built it", "answers": [{"text": "the town"}]},
        {"id": "q-sold", "question": "who sold it", "answers": [], "is_impossible": True},
    ]
    path = tmp_path / "dev-v2.0.json"
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": "the town built it", "qas": questions}]}]}))
    with pytest.raises(InputError, match=r"row 2 of .*dev-v2\.0\.json.*'q-sold'.*'answers'.* no answer"):
        SquadTask.load(path, TOKENIZER)
    assert SquadTask.load(path, TOKENIZER, require_references=False).sample_count == 2


def test_tokenizer_without_cls_token_is_rejected_on_load():
    with pytest.raises(InputError, match=r"needs \[CLS\] and \[SEP\]"):
        SquadTask.load("sample", tiny.build_tokenizer(True))


@pytest.mark.parametrize(
    ("response", "dtype", "message"),
    [
        (bytes(12), None, "has 12 bytes"),
        (bytes(8 * 385), None, "has 3080 bytes"),
        (np.full((4, 2), np.nan, np.float32).tobytes(), None, "contains NaN"),
        (bytes(8), "float16", "must be one of: float32"),
    ],
    ids=["partial", "long", "nan", "dtype"],
)
def test_invalid_response_raises_input_error(response, dtype, message):
    with pytest.raises(InputError, match=message):
        SquadTask.load("sample", TOKENIZER, row_limit=1).score([response], dtype)


@real.needs_data
@pytest.mark.slow
def test_numeric_alignment_changes_no_answer_of_squad_dev_set():
    rows = SquadTask.load(real.DATA / "squad/dev-v1.1.json", TOKENIZER).rows
    assert len(rows) == 10_570
    assert all(align_numeric_answer(answer, row["context"]) == answer for row in rows for answer in row["output"])
