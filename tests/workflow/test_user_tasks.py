"""`run`, `compare`, `gate` and `inspect` on tasks outside MLPerf, with and without references."""

import numpy as np
import pytest
from scipy import special, stats

import octavo
from octavo.cli.evaluation_output import print_run
from tests import tiny

pytestmark = pytest.mark.slow

TEXTS = ["the bridge reopened on monday", "barley grows in salty soil", "the metro was shut", "rovers won the match"]
OPTIONS = {"calibration_samples": 2, "max_length": 32}
RUN_OPTIONS = OPTIONS | {"duration": 0.0001}


def predict_values(model, key):
    return np.array([output[key] for output in octavo.predict(model, TEXTS)["outputs"]], dtype=np.float64)


def test_prompts_without_references_pass_on_max_kl_and_are_gated_on_kl(checkpoints, tmp_path, capsys):
    rows = [{"prompt": text} for text in TEXTS]
    out = tmp_path / "out"
    result = octavo.run(checkpoints["llama"], out, data=rows, max_new_tokens=3, max_kl=0.1, **RUN_OPTIONS)
    assert (result["benchmark"], result["verdict"], result["mlperf_targets"]) == ("custom", "pass", None)
    assert {example["prompt"] for example in result["examples"]} == set(TEXTS)
    assert result["performance"]["not_official_because"] == ["custom is not an MLPerf benchmark"]
    print_run(result)
    assert result["examples"][0]["prompt"] in capsys.readouterr().out

    gate_result = octavo.gate(out / "artifact", tmp_path / "baseline.json", rows, max_new_tokens=3, update=True)
    assert list(gate_result["metrics"]) == ["kl"]
    with pytest.raises(octavo.InputError, match="nothing to gate"):
        octavo.gate(checkpoints["llama"], tmp_path / "float.json", rows, update=True)


def test_reranker_kl_matches_its_logits_and_labels_are_gated(tmp_path):
    model = tiny.save_encoder("sequence-classification", tmp_path / "float", num_labels=1)
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)]
    result = octavo.run(model, tmp_path / "out", data=rows, recipe={"linear": {"format": "fp8"}}, **RUN_OPTIONS)
    artifact = result["calibration"]["artifact"]
    expected, actual = [special.expit(predict_values(name, "logits") * [-1, 1]) for name in (model, artifact)]
    assert result["fidelity"]["kl"] == pytest.approx(stats.entropy(expected, actual, axis=1).mean(), rel=0.05)
    assert list(result["recovery"]) == ["accuracy"]
    assert list(octavo.gate(artifact, tmp_path / "baseline.json", rows, update=True)["metrics"]) == ["kl", "accuracy"]


def test_token_classifier_is_compared_on_every_token(tmp_path):
    model = tiny.save_encoder("token-classification", tmp_path / "float", num_labels=3)
    rows = [{"tokens": text.split(), "ner_tags": [0] * len(text.split())} for text in TEXTS]
    result = octavo.compare(model, tmp_path / "out", recipes="default", data=rows, **OPTIONS)["results"][0]
    assert result["predictions"] == sum(map(len, tiny.build_tokenizer(False)(TEXTS).input_ids))
    assert "accuracy" in result["scores"]
    assert "LABEL_" in octavo.inspect(result["artifact"], samples=1)["changed"][0]["float"]


def test_embedding_kl_is_the_cosine_distance(tmp_path):
    model = tiny.save_encoder("sentence-embedding", tmp_path / "float")
    result = octavo.run(model, tmp_path / "out", data=TEXTS, **RUN_OPTIONS)
    artifact = result["calibration"]["artifact"]
    expected, actual = [predict_values(name, "embedding") for name in (model, artifact)]
    assert result["fidelity"]["kl"] == pytest.approx(1 - (expected * actual).sum(1).mean(), rel=0.05)
    assert (result["verdict"], result["samples_needed"]) == ("inconclusive", None)
    assert "--max-kl" in result["verdict_reasons"][0]
    assert list(octavo.gate(artifact, tmp_path / "baseline.json", TEXTS, update=True)["metrics"]) == ["kl"]
