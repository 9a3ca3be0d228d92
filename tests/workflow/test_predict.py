"""Each BERT head on the user's text, against transformers, and as an artifact."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import octavo
from octavo.cli.commands.predict import print_predictions
from tests import tiny

TEXTS = ["The river floods, and Zürich waits.", "snow", ""]
LONG_TEXT = "the water of the unpredictable river " * 40
MAX_LENGTH = 64
LABELS = {0: "O", 1: "B-LOC", 2: "I-LOC"}
NEW_HEADS = ("sequence-classification", "token-classification", "sentence-embedding")


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return {
        head: tiny.save_encoder(
            head, tmp_path_factory.mktemp(head), id2label=LABELS, max_position_embeddings=MAX_LENGTH
        )
        for head in NEW_HEADS
    }


@torch.no_grad()
def run_reference(head, directory, text, pair=None, max_length=MAX_LENGTH):
    """Return the logits, or the hidden states, of one input."""
    model = getattr(transformers, tiny.BERT_HEADS[head]).from_pretrained(directory)
    inputs = tiny.build_tokenizer(False)(text, pair, truncation=True, max_length=max_length, return_tensors="pt")
    return model(**inputs)[0][0]


def predict_values(model, texts, key, **options):
    return [torch.tensor(output[key]) for output in octavo.predict(model, texts, **options)["outputs"]]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [("snow", None), (LONG_TEXT, None), ("why?", TEXTS[0]), ("why?", LONG_TEXT), (LONG_TEXT, "a"), (LONG_TEXT,) * 2],
    ids=["text", "long-text", "pair", "long-second", "long-first", "long-both"],
)
def test_sequence_logits_match_transformers(first, second, encoders):
    directory = encoders["sequence-classification"]
    expected = run_reference("sequence-classification", directory, first, second)
    output = octavo.predict(directory, first, pair=second, dtype="float32")["outputs"][0]
    assert_close(torch.tensor(output["logits"]), expected)
    assert output["label"] == LABELS[int(expected.argmax())]
    assert output["truncated"] == (LONG_TEXT in (first, second))


def test_reranker_query_precedes_each_text():
    reference = tiny.build_model("sequence-classification", num_labels=1)
    tokenizer = tiny.build_tokenizer(False)
    outputs = octavo.predict(reference, TEXTS[:2], question="why?", tokenizer=tokenizer, dtype="float32")["outputs"]
    expected = reference(**tokenizer(["why?"] * 2, TEXTS[:2], padding=True, return_tensors="pt")).logits
    assert_close(torch.tensor([output["logits"] for output in outputs]), expected.detach())
    assert "label" not in outputs[0]


def test_token_logits_match_transformers(encoders):
    directory = encoders["token-classification"]
    outputs = octavo.predict(directory, TEXTS, dtype="float32")["outputs"]
    for text, output in zip(TEXTS, outputs):
        expected = run_reference("token-classification", directory, text)
        assert_close(torch.tensor(output["logits"]), expected)
        assert output["labels"] == [LABELS[index] for index in expected.argmax(1).tolist()]
    assert " ".join(word["word"] for word in outputs[0]["words"]) == "The river floods , and Zürich waits ."


def test_token_classification_labels_every_word_of_long_text(encoders):
    output = octavo.predict(encoders["token-classification"], LONG_TEXT)["outputs"][0]
    assert [word["word"] for word in output["words"]] == LONG_TEXT.split()
    first_tokens = [pair for pair in zip(output["tokens"], output["labels"]) if not pair[0].startswith(("##", "["))]
    assert [word["label"] for word in output["words"]] == [label for _, label in first_tokens]
    assert "[CLS] ##" not in " ".join(output["tokens"])


@pytest.mark.parametrize(
    ("pooling_config", "normalize", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, True, lambda states: F.normalize(states.mean(0), dim=0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, False, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, False, lambda states: torch.cat([states.amax(0), states.mean(0)])),
        ({"pooling_mode": ["lasttoken", "cls"]}, False, lambda states: torch.cat([states[-1], states[0]])),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, False, lambda states: states.sum(0) / len(states) ** 0.5),
        (
            {"pooling_mode": "weightedmean"},
            False,
            lambda states: torch.tensor(np.average(states, axis=0, weights=range(1, len(states) + 1))).float(),
        ),
    ],
)
def test_embedding_uses_checkpoint_pooling(pooling_config, normalize, pool, encoders, tmp_path):
    directory = shutil.copytree(encoders["sentence-embedding"], tmp_path / "model")
    module_names = ["Transformer", "Pooling", "Normalize"] if normalize else ["Transformer", "Pooling"]
    tiny.save_embedding_modules(directory, pooling_config, module_names)
    texts = [TEXTS[0], LONG_TEXT]
    for text, actual in zip(texts, predict_values(directory, texts, "embedding", dtype="float32")):
        states = run_reference("sentence-embedding", directory, text, max_length=tiny.EMBEDDING_MAX_LENGTH)
        assert_close(actual, pool(states))

    (tmp_path / "saved").mkdir()
    checkpoint = octavo.load(directory).checkpoint
    checkpoint.save_without_weights(tmp_path / "saved")
    assert octavo.load(tmp_path / "saved").checkpoint.config.sentence_embedding == checkpoint.config.sentence_embedding


def test_embedding_applies_default_prompt(encoders, tmp_path):
    directory = shutil.copytree(encoders["sentence-embedding"], tmp_path / "model")
    expected = predict_values(directory, "river snow", "embedding")
    settings = {"prompts": {"query": "river "}, "default_prompt_name": "query"}
    (directory / "config_sentence_transformers.json").write_text(json.dumps(settings))
    assert_close(predict_values(directory, "snow", "embedding"), expected)


def test_unsupported_or_missing_modules_raise_input_error(encoders, tmp_path):
    directory = shutil.copytree(encoders["sentence-embedding"], tmp_path / "model")
    tiny.save_embedding_modules(directory, {}, ["Transformer", "Pooling", "Dense", "Normalize"])
    with pytest.raises(octavo.InputError, match=r"sentence_transformers\.models\.Dense"):
        octavo.load(directory)
    (directory / "modules.json").unlink()
    with pytest.raises(octavo.InputError, match=r"needs the modules\.json"):
        octavo.predict(directory, "snow", question="why?")


def test_answer_is_best_span_of_transformers_logits(checkpoints, capsys):
    words = ["the", "in", "and", "to", "is", "of", "a"]
    inputs = tiny.build_tokenizer(False)("the", " ".join(words), return_tensors="pt")
    reference = tiny.build_model("bert")(**inputs)
    scores = reference.start_logits[0, 3:-1, None] + reference.end_logits[0, 3:-1]
    assert len(scores) == len(words)
    start, end = divmod(int(scores.masked_fill(scores.triu() == 0, -torch.inf).argmax()), len(words))
    print_predictions(octavo.predict(checkpoints["bert"], " ".join(words), question="the", dtype="float32"))
    assert capsys.readouterr().out == " ".join(words[start : end + 1]) + "\n"


@pytest.mark.parametrize(
    ("name", "texts", "options", "message"),
    [
        ("llama", "a", {}, "use `generate`"),
        ("bert", "a", {}, "pass --question"),
        ("sentence-embedding", "a", {"pair": "b"}, "neither --question nor --pair"),
        ("sequence-classification", "a", {"pair": "b", "question": "c"}, "not both"),
        ("sequence-classification", ["a", "b", "c"], {"pair": ["d", "e"]}, "2 entries for 3 texts"),
        ("token-classification", ["a", 7], {}, r"texts\[1\] must be a string"),
        ("token-classification", [], {}, "texts is empty"),
    ],
)
def test_invalid_input_raises_input_error(name, texts, options, message, checkpoints, encoders):
    with pytest.raises(octavo.InputError, match=message):
        octavo.predict((checkpoints | encoders)[name], texts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("head", NEW_HEADS)
def test_artifact_and_program_keep_head(head, encoders, tmp_path):
    result = octavo.calibrate(encoders[head], tmp_path / "artifact", calibration_samples=8)
    assert (result["data"], result["template"]) == ("sample", "none")
    key = "embedding" if head == "sentence-embedding" else "logits"
    expected = predict_values(encoders[head], TEXTS[0], key)[0]
    for qlevel in (2, 3, 4):
        actual = predict_values(tmp_path / "artifact", TEXTS[0], key, qlevel=qlevel)[0]
        assert 0 < (actual - expected).norm() < 0.1 * expected.norm()
    octavo.export(tmp_path / "artifact", tmp_path / "program")
    assert_close(predict_values(tmp_path / "program", TEXTS[0], key)[0], actual)


@pytest.mark.slow
@pytest.mark.parametrize("head", NEW_HEADS)
def test_run_reports_agreement_and_accuracy_on_labelled_rows(head, encoders, tmp_path):
    texts = ["the water", "of a"]
    rows = []
    for text, output in zip(texts, octavo.predict(encoders[head], texts)["outputs"]):
        tags = [word["label"] for word in output.get("words", ())]
        rows.append({"text": text, "label": output.get("label"), "tags": tags})
    result = octavo.run(encoders[head], tmp_path / "run", data=rows, calibration_samples=4, duration=0.0001)
    assert result["benchmark"] == head
    assert 0 < result["fidelity"]["kl"] < 0.01
    assert result["float"] == ({} if head == "sentence-embedding" else {"accuracy": 100})
