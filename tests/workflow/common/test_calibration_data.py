import copy
import json

import datasets
import pytest
from tokenizers import processors

import octavo
from octavo import InputError
from octavo.data import SAMPLE_DIRECTORY
from octavo.mlperf.tasks import TASKS
from octavo.mlperf.tasks.cnn_dailymail import LLAMA_TEMPLATE
from octavo.workflow.common.calibration_data import load_calibration_samples, load_held_out_samples, load_token_windows
from tests import tiny

TEXT = "The bridge reopened on Monday."
QUESTIONS = [{"id": f"q{index}", "context": f"the town has {index} mills", "question": "what"} for index in range(3)]


@pytest.fixture(scope="module")
def llama(checkpoints):
    return octavo.load(checkpoints["llama"], device="cpu")


@pytest.fixture(scope="module")
def bert(checkpoints):
    return octavo.load(checkpoints["bert"], device="cpu")


def decode_samples(model, sample_set):
    return [model.checkpoint.tokenizer.decode(sample.tokens) for sample in sample_set.samples]


def write_ids(directory, *ids):
    (directory / "ids.txt").write_text("\r\n".join(ids))
    return directory / "ids.txt"


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([TEXT], {}),
        ([TEXT], {"benchmark": "llama3.1-8b"}),
        ([{"text": TEXT}], {}),
        ([{"text": TEXT, "id": 1, "summary": "A bridge."}], {}),
        ([{"article": TEXT}], {}),
        ([{"body": TEXT}], {"columns": {"input": "Body"}}),
        ([{"input": TEXT, "output": "A bridge."}], {"columns": {"text": "input"}}),
    ],
)
def test_plain_text_gets_no_template(llama, data, options):
    sample_set = load_calibration_samples(llama, iter(data), **options)
    assert decode_samples(llama, sample_set) == [TEXT]
    assert (sample_set.data, sample_set.template) == ("in-memory data", "none")


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"text": TEXT}, {"benchmark": "llama3.1-8b"}),
        ({"article": TEXT, "highlights": "A bridge."}, {}),
        ({"instruction": "Summarize the following news article:", "input": TEXT, "output": ["unread"]}, {}),
        ({"body": TEXT, "gist": "A bridge."}, {"columns": {"input": "body", "output": "gist"}}),
    ],
)
def test_named_benchmark_or_its_columns_select_template(llama, record, options):
    sample_set = load_calibration_samples(llama, [record], **options)
    assert decode_samples(llama, sample_set) == [LLAMA_TEMPLATE.format(input=TEXT)]
    assert sample_set.template == "llama3.1-8b"


def test_open_orca_columns_select_its_template(llama):
    sample_set = load_calibration_samples(llama, [{"system_prompt": "", "question": "Why?", "response": "So."}])
    assert decode_samples(llama, sample_set) == ["<s>[INST] Why? [/INST]"]
    assert sample_set.template == "llama2-70b"


def test_unread_input_column_of_plain_text_logs_warning(llama, caplog):
    sample_set = load_calibration_samples(llama, [{"context": TEXT, "question": "When?", "response": "Monday"}])
    assert decode_samples(llama, sample_set) == [TEXT]
    assert "input in the column 'question', which is not read" in caplog.text


def test_bundled_sample_gets_default_template_and_disjoint_held_out_rows(llama):
    lines = (SAMPLE_DIRECTORY / "calibration.jsonl").read_text(encoding="utf-8").splitlines()
    calibration = load_calibration_samples(llama, "sample", columns={"input": "body"}, max_length=4096)
    assert decode_samples(llama, calibration) == [
        LLAMA_TEMPLATE.format(input=json.loads(line)["context"]) for line in lines
    ]
    assert (calibration.data, calibration.template) == ("sample", "llama3.1-8b")
    held_out = load_held_out_samples(llama, None, count=2)
    assert [len(sample.tokens) for sample in held_out.samples] == [256, 256]
    assert not any(
        text in prompt for text in decode_samples(llama, held_out) for prompt in decode_samples(llama, calibration)
    )


def test_text_file_is_split_into_windows(llama, tmp_path):
    text = f"{TEXT}\n\n" * 5
    (tmp_path / "corpus.txt").write_text(text)
    tokens = llama.checkpoint.tokenizer.encode(text)
    expected = [tokens[:8], tokens[8:16]]
    sample_set = load_calibration_samples(llama, tmp_path / "corpus.txt", count=2, max_length=8)
    assert [sample.tokens for sample in sample_set.samples] == expected
    assert (sample_set.data, sample_set.template) == ("corpus.txt", "none")
    assert load_token_windows(llama, tmp_path / "corpus.txt", window=8, count=2) == (expected, "corpus.txt", "none")
    with pytest.raises(InputError, match="fewer than one window of 4000"):
        load_token_windows(llama, tmp_path / "corpus.txt", window=4000)


def test_token_windows_read_only_start_of_large_file(llama, tmp_path):
    with (tmp_path / "sparse.jsonl").open("w") as file:
        file.write((json.dumps({"text": TEXT * 20}) + "\n") * 20)
        file.truncate(10**11)
    assert len(load_token_windows(llama, tmp_path / "sparse.jsonl", window=32, count=2).windows) == 2


def test_templated_text_gets_no_second_bos(checkpoints):
    tokenizer = copy.deepcopy(tiny.build_tokenizer(True))
    tokenizer.bos_token = "<end>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<end> $A", special_tokens=[("<end>", tokenizer.bos_token_id)]
    )
    model = octavo.load(checkpoints["llama"], device="cpu", tokenizer=tokenizer)
    sample_set = load_calibration_samples(model, [{"text": f"<end>{TEXT}"}, {"text": TEXT}])
    assert decode_samples(model, sample_set) == [f"<end>{TEXT}"] * 2


@pytest.mark.parametrize("text", ["🙂🎉👩‍👩‍👧", "東京は日本の首都です。", "\x00\x1b[31m<b>", "\u200b", "word " * 2000])
def test_unusual_text_yields_samples(llama, bert, text):
    rows = [{"context": text, "question": text, "output": "a"}]
    assert load_calibration_samples(llama, rows).samples
    assert load_calibration_samples(bert, rows).samples


def test_id_list_selects_rows_in_its_order(llama, tmp_path):
    rows = [{"id": index, "text": f"text {index}"} for index in range(4)]
    sample_set = load_calibration_samples(llama, rows, ids=write_ids(tmp_path, "3", "1", "2"), count=2)
    assert decode_samples(llama, sample_set) == ["text 3", "text 1"]
    assert sample_set.ids_hash == load_calibration_samples(llama, rows, ids=write_ids(tmp_path, "1", "2", "3")).ids_hash
    assert sample_set.ids_hash != load_calibration_samples(llama, rows, ids=write_ids(tmp_path, "3", "1")).ids_hash


@pytest.mark.parametrize("ids", [("2", "0"), ("q2", "q0")], ids=["feature-indices", "question-ids"])
def test_bert_id_list_refers_to_dev_set_by_default(bert, ids, tmp_path, monkeypatch):
    splits = {"validation": QUESTIONS, "train": QUESTIONS[::-1]}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split, streaming: splits[split])
    sample_set = load_calibration_samples(bert, None, ids=write_ids(tmp_path, *ids))
    samples = TASKS["bert"].load(QUESTIONS, bert.checkpoint.tokenizer, require_references=False).samples
    assert sample_set.samples == [samples[2], samples[0]]
    assert sample_set.data == "rajpurkar/squad::validation"


def test_feature_indices_into_other_data_log_warning(bert, tmp_path, caplog):
    load_calibration_samples(bert, QUESTIONS, ids=write_ids(tmp_path, "1"))
    assert "indexes the 3 features of the in-memory data" in caplog.text


@pytest.mark.parametrize(
    ("rows", "ids", "message"),
    [
        (QUESTIONS, ("q1", "q9"), "1 of the 2 listed ids, such as 'q9'"),
        (QUESTIONS, ("3",), "feature index 3, but .* only 3 features"),
        (QUESTIONS, (" ",), "is empty"),
        ([*QUESTIONS, {"id": "q1", "context": "other"}], ("q1",), "different rows with the id 'q1'"),
    ],
)
def test_invalid_id_list_raises_input_error(bert, rows, ids, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_calibration_samples(bert, rows, ids=write_ids(tmp_path, *ids))


@pytest.mark.parametrize("options", [{"count": 0}, {"max_length": float("nan")}, {"benchmark": "bert"}])
def test_invalid_option_raises_input_error(llama, options):
    with pytest.raises(InputError, match="must be"):
        load_calibration_samples(llama, "sample", **options)
