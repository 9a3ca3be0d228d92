"""BERT-large and SmolLM2 from the hub, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForQuestionAnswering

import octavo
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from tests.support import real
from tests.support.oracles import assert_same_logits, generate_reference_tokens

pytestmark = pytest.mark.slow

TEXT = read_corpus(SAMPLE_DIRECTORY / "articles.jsonl")


@pytest.fixture(scope="module")
def smollm2():
    return octavo.load(real.SMOLLM2, dtype="float32")


@pytest.fixture(scope="module")
def smollm2_reference():
    return AutoModelForCausalLM.from_pretrained(real.SMOLLM2, dtype=torch.float32)


def test_bert_logits_match_transformers():
    model = octavo.load(real.BERT, dtype="float32")
    reference = AutoModelForQuestionAnswering.from_pretrained(real.BERT, dtype=torch.float32)
    assert_same_logits(model, reference, [model.tokenize(TEXT[:30]), model.tokenize(TEXT[:700])])


def test_smollm2_logits_match_transformers(smollm2, smollm2_reference):
    assert_same_logits(smollm2, smollm2_reference, [smollm2.tokenize(TEXT[:30]), smollm2.tokenize(TEXT[:700])])


def test_smollm2_perplexity_matches_transformers(smollm2, smollm2_reference):
    input_ids = torch.tensor(smollm2.tokenize(TEXT)[:512]).view(2, 256)
    with torch.no_grad():
        expected = smollm2_reference(input_ids, labels=input_ids).loss.exp().item()
    actual = octavo.perplexity(smollm2, "sample", window=256, windows=2)["perplexity"]
    assert actual == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("beams", [1, 4])
def test_smollm2_generation_matches_transformers(beams, smollm2, smollm2_reference):
    prompt = smollm2.tokenize(TEXT[:280])
    output = smollm2.generate(prompt, beams=beams, max_new_tokens=16)["outputs"][0]
    assert output["tokens"] == generate_reference_tokens(smollm2_reference, prompt, beams, max_new_tokens=16)
