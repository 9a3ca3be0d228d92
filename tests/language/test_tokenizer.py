"""Tokenizer formats, validation, and what artifacts and exports preserve."""

import io
import json

import pytest
import sentencepiece
import transformers

import octavo
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from octavo.language.tokenizer import encode_prompt, load_tokenizer
from tests import tiny
from tests.support.checkpoints import calibrate_quickly, update_json

CASED_TOKENS = [*tiny.BERT_SPECIAL_TOKENS, "the", "The", "mill", "Zürich"]
CHAT_TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
GENERATION_SETTINGS = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [1, 7]}


@pytest.fixture
def sentencepiece_directory(llama_directory):
    """A Llama checkpoint whose only vocabulary is `tokenizer.model`."""
    serialized_model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(read_corpus(SAMPLE_DIRECTORY / "articles.jsonl").split(". ")),
        model_writer=serialized_model,
        vocab_size=tiny.VOCAB_SIZE,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (llama_directory / "tokenizer.json").unlink()
    (llama_directory / "tokenizer.model").write_bytes(serialized_model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (llama_directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return llama_directory


def test_sentencepiece_model_is_loaded_and_preserved(sentencepiece_directory, tmp_path):
    model_path = sentencepiece_directory / "tokenizer.model"
    expected = sentencepiece.SentencePieceProcessor(str(model_path)).encode("the town council", add_bos=True)
    artifact = calibrate_quickly(sentencepiece_directory, tmp_path / "artifact")
    assert octavo.load(sentencepiece_directory).tokenize("the town council") == expected
    assert octavo.load(artifact).tokenize("the town council") == expected
    assert (artifact / "tokenizer.model").read_bytes() == model_path.read_bytes()
    assert not any(str(tmp_path) in path.read_text() for path in artifact.glob("*.json"))


def test_prompt_that_starts_with_bos_gets_no_second_bos(sentencepiece_directory):
    tokenizer = load_tokenizer(sentencepiece_directory)
    for text in ("<s>the mill", "<s><s>the mill"):
        assert encode_prompt(tokenizer, text) == tokenizer(text, add_special_tokens=False).input_ids
    assert encode_prompt(tokenizer, "the mill")[0] == tokenizer.bos_token_id


def test_generated_text_continues_prompt_text(sentencepiece_directory):
    model = octavo.load(sentencepiece_directory)
    prompts = ["the town", "a mill is", "on", "the river"]
    streamed_texts = [""] * len(prompts)
    for output in model.stream(prompts, max_new_tokens=6):
        streamed_texts[output.key] += output.text
    completions = model.generate(prompts, max_new_tokens=6)["outputs"]
    assert [completion["text"] for completion in completions] == streamed_texts
    assert any(text.startswith(" ") for text in streamed_texts)
    for prompt, completion in zip(prompts, completions):
        tokens = model.tokenize(prompt) + completion["tokens"]
        assert prompt + completion["text"] == model.checkpoint.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("settings", [None, {}, {"tokenizer_class": "BertTokenizer"}])
def test_cased_vocabulary_is_not_lower_cased(settings, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(CASED_TOKENS), encoding="utf-8")
    if settings is not None:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "saved")
    for source in (tmp_path, tmp_path / "vocab.txt", tmp_path / "saved"):
        assert load_tokenizer(source).tokenize("The mill Zürich") == ["The", "mill", "Zürich"]


def test_vocabulary_with_bom_and_crlf_keeps_its_ids(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(CASED_TOKENS).encode("utf-8-sig"))
    assert load_tokenizer(tmp_path).get_vocab() == {token: index for index, token in enumerate(CASED_TOKENS)}


def test_python_only_tokenizer_loads(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*tiny.BERT_SPECIAL_TOKENS, "水", "車"]), encoding="utf-8")
    settings = {
        "tokenizer_class": "BertJapaneseTokenizer",
        "word_tokenizer_type": "basic",
        "subword_tokenizer_type": "character",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert encode_prompt(load_tokenizer(tmp_path), "水車") == [2, 5, 6, 3]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["directory", "hub", "memory"])
def test_chat_templates_and_generation_config_reach_artifact_and_export(source, llama_directory, hub, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_directory)
    tokenizer.chat_template = CHAT_TEMPLATES
    tokenizer.save_pretrained(llama_directory)
    transformers.GenerationConfig(**GENERATION_SETTINGS).save_pretrained(llama_directory)
    update_json(llama_directory / "config.json", architectures=["LLaMAForCausalLM"])
    hub.push("a" * 40, llama_directory)
    models = {
        "directory": llama_directory,
        "hub": "example/tiny",
        "memory": transformers.LlamaForCausalLM.from_pretrained(llama_directory),
    }
    artifact = calibrate_quickly(models[source], tmp_path / "artifact")
    octavo.export(artifact, tmp_path / "export", format="compressed-tensors")
    for directory in (artifact, tmp_path / "export"):
        assert transformers.AutoTokenizer.from_pretrained(directory).chat_template == CHAT_TEMPLATES
        generation_config = transformers.GenerationConfig.from_pretrained(directory)
        assert {key: getattr(generation_config, key) for key in GENERATION_SETTINGS} == GENERATION_SETTINGS
        assert json.loads((directory / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
        assert not any(str(tmp_path) in path.read_text() for path in directory.glob("*.json"))


def test_mismatched_tokenizer_raises_input_error(checkpoints):
    with pytest.raises(octavo.InputError, match=r"does not match .*its id for"):
        octavo.generate(checkpoints["llama"], "The", tokenizer=checkpoints["bert"])
    for vocab_size in (512, 10_000):
        model = tiny.build_model("llama", vocab_size=vocab_size)
        with pytest.raises(octavo.InputError, match=f"does not match .*vocab_size is {vocab_size:,}"):
            octavo.generate(model, "The", tokenizer=checkpoints["llama"])


def test_missing_tokenizer_raises_input_error(llama_directory):
    (llama_directory / "tokenizer.json").unlink()
    with pytest.raises(octavo.InputError, match=r"no tokenizer files.*--tokenizer"):
        octavo.generate(llama_directory, "The")
