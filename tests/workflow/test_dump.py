"""The `dump` command."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import octavo
from octavo.generators.generator import BatchingConfig
from octavo.ops.step import Sample
from tests import FIXTURES
from tests.support.exports import calibrate_one_layer
from tests.support.files import limit_file_size

RELEASE = FIXTURES / "release_0_3_0"
ARTIFACT = RELEASE / "llama_artifact"
PROMPT = "The town by the river"


@pytest.fixture
def dump_path(tmp_path):
    octavo.dump(ARTIFACT, PROMPT, out=tmp_path / "dump.safetensors", device="cpu")
    return tmp_path / "dump.safetensors"


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_dump_reports_first_differing_node_in_graph_order(architecture, tmp_path):
    def run_dump(**options):
        return octavo.dump(RELEASE / f"{architecture}_artifact", PROMPT, qlevel=3, device="cpu", **options)

    written = run_dump(out=tmp_path / "original")
    identical = run_dump(against=tmp_path / "original")
    assert identical["valid"]
    assert identical["compared"] == written["tensors"]

    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "original").items() if "matmul" in name}
    first_name = next(name for name in tensors if ".0." in name)
    later_name = next(name for name in tensors if ".1." in name)
    tensors[first_name][0] += 5000
    tensors[later_name][0] += 5000
    save_file(tensors, tmp_path / "changed")
    result = run_dump(against=tmp_path / "changed")
    assert not result["valid"]
    assert result["first_difference"]["node"] == first_name
    assert result["first_difference"]["differing_values"] == tensors[first_name].shape[1]
    assert result["first_difference"]["values"] == tensors[first_name].numel()


def test_dump_names_are_in_released_operator_listing(dump_path):
    listing = (RELEASE / "llama_qlevel4/operators.txt").read_text()
    listed_names = {line.partition(" = ")[0] for line in listing.splitlines()}
    dumped_names = set(load_file(dump_path))
    assert len(dumped_names) > 30
    assert dumped_names <= listed_names


class NodeRecorder(torch.fx.Interpreter):
    """Records a program's tensors as a user without Octavo would."""

    def __init__(self, module):
        super().__init__(module)
        self.tensors = {}

    def run_node(self, node):
        value = super().run_node(node)
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            self.tensors[node.name] = value.clone(memory_format=torch.contiguous_format)
        return value


@pytest.mark.slow
def test_dump_accepts_node_names_and_padded_shapes_of_exported_program(tmp_path):
    artifact = calibrate_one_layer("llama", tmp_path)
    program = tmp_path / "program"
    octavo.export(artifact, program, qlevel=3, tokens=16, sequences=1, context=128)
    recorder = NodeRecorder(torch.export.load(program / "prefill.pt2").module())
    positions = torch.arange(16, dtype=torch.int32)
    tokens = positions + 5  # the rows after the prompt's five are arbitrary padding
    page_table = torch.tensor([[2, 1]], dtype=torch.int32)
    mask = torch.ones(1, 16, 128, dtype=torch.bool).tril()
    recorder.run(tokens, positions, positions + 128, page_table, mask, [torch.zeros(2, 3, 2, 64, 32, dtype=torch.int8)])
    save_file(recorder.tensors, tmp_path / "recorded")
    prompt = tokens[:5].tolist()
    for model in (artifact, program):
        result = octavo.dump(model, prompt, qlevel=3, against=tmp_path / "recorded", device="cpu")
        assert result["first_difference"] is None
        assert result["compared"] > 0.8 * len(recorder.tensors)

    recorder.tensors["_int_mm_2"][4] += 5000
    save_file(recorder.tensors, tmp_path / "changed")
    result = octavo.dump(program, prompt, against=tmp_path / "changed", device="cpu")
    assert result["first_difference"]["node"] == "_int_mm_2"
    with pytest.raises(octavo.InputError, match="one call of the program takes 16"):
        octavo.dump(program, [5] * 17, against=tmp_path / "changed")


@pytest.mark.slow
def test_dump_with_infinite_attention_scores_matches_itself(tmp_path):
    artifact = calibrate_one_layer("llama", tmp_path, recipe={"attention": {"probabilities": "int8"}})
    program = tmp_path / "program"
    octavo.export(artifact, program, qlevel=3, tokens=16, sequences=1, context=128)
    prompt = [5, 6, 7]
    octavo.dump(program, prompt, out=tmp_path / "original", device="cpu")
    assert octavo.dump(program, prompt, against=tmp_path / "original", device="cpu")["valid"]

    name, scores = next(item for item in load_file(tmp_path / "original").items() if item[1].isinf().any())
    for changed_scores in (scores * 2, scores.nan_to_num(neginf=0.0)):
        save_file({name: changed_scores}, tmp_path / "changed")
        result = octavo.dump(program, prompt, against=tmp_path / "changed", device="cpu")
        assert result["first_difference"]["node"] == name


def test_dump_of_dynamic_program_is_accepted_by_its_artifact(tmp_path):
    octavo.dump(RELEASE / "llama_qlevel4", PROMPT, out=tmp_path / "program", device="cpu")
    tensors = {name: tensor for name, tensor in load_file(tmp_path / "program").items() if name.startswith("linear")}
    save_file(tensors, tmp_path / "linears")
    assert octavo.dump(ARTIFACT, PROMPT, against=tmp_path / "linears", device="cpu")["valid"]


def test_dump_with_question_has_logits_of_both_segments(tmp_path):
    model = octavo.load(RELEASE / "bert_artifact", device="cpu")
    octavo.dump(model, "the town", question="where", out=tmp_path / "dump")
    [logits] = [tensor for name, tensor in load_file(tmp_path / "dump").items() if "index_select" in name]
    encoding = model.checkpoint.tokenizer("where", "the town")
    sample = Sample(encoding.input_ids, encoding.token_type_ids.index(1))
    [output] = model.create_engine([sample], None, BatchingConfig()).stream([sample])
    assert torch.allclose(logits, torch.tensor(output.values))


def test_nan_is_a_difference(dump_path, tmp_path):
    name, tensor = next((name, tensor) for name, tensor in load_file(dump_path).items() if tensor.is_floating_point())
    save_file({name: torch.full_like(tensor, torch.nan)}, tmp_path / "nan")
    assert octavo.dump(ARTIFACT, PROMPT, against=tmp_path / "nan", device="cpu")["first_difference"]["node"] == name


def test_existing_file_is_replaced_only_by_complete_dump_with_overwrite(dump_path):
    original = dump_path.read_bytes()
    with pytest.raises(octavo.InputError, match="--overwrite"):
        octavo.dump(ARTIFACT, "Another prompt", out=dump_path)
    with pytest.raises(octavo.InputError, match="the file to compare with"):
        octavo.dump(ARTIFACT, PROMPT, out=dump_path, against=dump_path, overwrite=True)
    with limit_file_size(50_000), pytest.raises(OSError, match=dump_path.name):
        octavo.dump(ARTIFACT, "Another prompt", out=dump_path, overwrite=True)
    assert list(dump_path.parent.iterdir()) == [dump_path]
    assert dump_path.read_bytes() == original

    octavo.dump(ARTIFACT, "Another prompt", out=dump_path, overwrite=True)
    assert dump_path.read_bytes() != original


def test_incomparable_file_raises_input_error(dump_path, tmp_path):
    with pytest.raises(octavo.InputError, match="has shape"):
        octavo.dump(ARTIFACT, f"{PROMPT} is small", against=dump_path)
    for tensors, message in (({}, "holds no tensors"), ({"model/unknown": torch.zeros(1)}, "holds model/unknown")):
        save_file(tensors, tmp_path / "other")
        with pytest.raises(octavo.InputError, match=message):
            octavo.dump(ARTIFACT, PROMPT, against=tmp_path / "other")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"out": None}, "--out .* or --against"),
        (PROMPT, {"tolerance": float("nan")}, "tolerance"),
        ([5] * 513, {}, "513 tokens, and the limit for a dump is 512"),
    ],
)
def test_invalid_option_raises_input_error(prompt, options, message, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        octavo.dump(ARTIFACT, prompt, **{"out": tmp_path / "dump"} | options)
