"""Recipe parsing, from mappings and from YAML files."""

import contextlib
import dataclasses
import json
import typing

import pydantic
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.errors import InputError
from octavo.ops.formats import FORMATS
from octavo.quant.recipe import AttentionScheme, LinearScheme, Recipe

SEEDED = settings(derandomize=True, deadline=None, max_examples=100, database=None)
BLOCK_INDICES = {f"layers.{index}.{name}": index for index in range(3) for name in ("up_proj", "down_proj")}
# Each line has 9 aliases to the previous one, so the last expands to 9 ** 8 values.
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(8))

WORDS = st.sampled_from(["linear", "head", "layers", "attention", "format", "smoothing", "scale", "static", "gelu"])
SCALARS = st.none() | st.booleans() | st.integers(-2, 200) | st.floats() | WORDS | st.text(max_size=3)
DOCUMENTS = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4))


@pytest.fixture(scope="module")
def recipe_path(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes") / "recipe.yaml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("linear: {smoothin: 0.5}", "'smoothin' in linear; did you mean 'smoothing'"),
        ("linaer: {}", "did you mean 'linear'"),
        ("attention: {xyz: 1}", "the keys are format, scale"),
        ("linear: {smoothing: 5}", "linear: smoothing must be from 0 to 1, got 5"),
        ("linear: {smoothing: .nan}", "from 0 to 1, got nan"),
        ("linear: {smoothing: '0,5'}", "smoothing must be a valid number or 'search'; got '0,5'"),
        ("linear: {smoothing: true}", "smoothing must be a valid number"),
        ("linear: {format: int3}", "format must be 'int8', 'int4', 'fp8'.*got 'int3'"),
        ("linear: {hadamard: 48}", "hadamard must be 0, 16, 32, 64 or 128; got 48"),
        ("linear: {fold: perhaps}", "fold must be a valid boolean"),
        ("linear: {zero_point: true}", "need `scale: static`"),
        ("linear: {format: fp8, scale: static, zero_point: true}", "fp8 has no zero_point"),
        ("linear: {format: nvfp4, scale: static}", "nvfp4 does not support `scale: static`"),
        ("linear: {weight_only: true, scale: static}", "weight_only does not support `scale: static`"),
        ("head: {percentile: 50}", "head: percentile must be from 90 to 100"),
        ("layers: {0: {scale: dynamic}}", "layers: 0: scale must be 'token' or 'static'"),
        ("attention: {zero_point: true}", "scale: head"),
        ("attention: {format: float, probabilities: int8}", "8-bit attention"),
        ("linear: {format: int4, weight_only: false}", "int4 needs `weight_only: true`"),
        ("linear: {format: int4, group_size: 16}", "group_size of int4 must be one of"),
        ("linear: {format: int4, group_size: 48}", "group_size must be"),
        ("linear: {format: int4, zero_point: true}", "set weight_zero_point"),
        ("linear: {group_size: 64}", "`group_size: 64` needs `format: int4`, got int8"),
        ("linear: {format: mxfp4, weight_zero_point: true}", "weight_zero_point needs `format: int4`"),
        ("attention: {scale: token, probabilities: int8}", "`scale: token` does not support"),
        ("gelu: relu", "gelu must be 'model', 'erf' or 'tanh'"),
        ("linear: int8", "linear must be a mapping"),
        ("linear: {scale: static}\nLinear: {smoothing: 1}", "'linear' is given twice"),
        ("linear: [", "expected"),
        ("linear: !!map x", "expected a mapping"),
        ("linear: {smoothing: 2020-13-45}", "month"),
        ("", "empty"),
        pytest.param("[" * 10**3, "16 levels", id="deep nesting"),
        pytest.param(NESTED_ALIASES, "50,000 values", id="nested aliases"),
        ("linear: &a [*a]", "50,000 values"),
        pytest.param("#" * (10**6 + 1), "1 MB", id="large file"),
    ],
)
def test_invalid_recipe_raises_input_error_with_path_and_cause(text, message, recipe_path):
    recipe_path.write_text(text)
    with pytest.raises(InputError, match=rf"(?s)recipe\.yaml.*{message}"):
        Recipe.read(recipe_path)


@SEEDED
@given(
    linear=st.builds(
        LinearScheme,
        smoothing=st.floats(0, 1) | st.just("search"),
        hadamard=st.sampled_from([0, 16, 128]),
        rounding=st.sampled_from(["nearest", "gptq"]),
        fold=st.booleans(),
    ),
    attention=st.builds(
        AttentionScheme,
        scale=st.sampled_from(["channel", "rotated", "head"]),
        query=st.sampled_from(["token", "static"]),
        probabilities=st.sampled_from(["float", "bfloat16", "int8"]),
    ),
    change_case=st.sampled_from([str, str.upper, str.title]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    quote=st.sampled_from(["", '"']),
)
def test_read_ignores_case_quoting_and_encoding(recipe_path, linear, attention, change_case, newline, encoding, quote):
    lines = []
    for section, scheme in (("linear", linear), ("attention", attention)):
        lines += ["", f"{section}:  # comment"]
        lines += [f"  {key}: {quote}{value}{quote}" for key, value in dataclasses.asdict(scheme).items()]
    recipe_path.write_bytes(change_case(newline.join(lines)).encode(encoding))
    assert Recipe.read(recipe_path) == Recipe(linear, attention)


@SEEDED
@given(DOCUMENTS)
def test_arbitrary_yaml_round_trips_through_json_or_raises_input_error(recipe_path, document):
    recipe_path.write_text(yaml.safe_dump(document))
    with contextlib.suppress(InputError):
        recipe = Recipe.read(recipe_path)
        assert Recipe.parse(json.loads(json.dumps(dataclasses.asdict(recipe)))) == recipe


def test_head_overrides_linear_only_if_present():
    assert Recipe.parse({"linear": {"hadamard": 32}}).head.format == "float"
    assert Recipe.parse({"linear": {"hadamard": 32}, "head": None}).head == LinearScheme(hadamard=32)


def test_layer_overrides_apply_in_order():
    recipe = Recipe.parse({"layers": {-1: {"format": "fp8"}, "*.down_proj": {"hadamard": 16}, 0: {"hadamard": 32}}})
    schemes = recipe.resolve_layer_schemes(BLOCK_INDICES)
    assert [scheme.format for scheme in schemes.values()] == ["int8"] * 4 + ["fp8"] * 2
    assert [scheme.hadamard for scheme in schemes.values()] == [32, 32, 0, 16, 0, 16]


@pytest.mark.parametrize("pattern", ["*.missing", 3, -4])
def test_unmatched_layer_pattern_raises_input_error(pattern):
    with pytest.raises(InputError, match="matches no layer"):
        Recipe.parse({"layers": {pattern: {"format": "float"}}}).resolve_layer_schemes(BLOCK_INDICES)


def test_nested_scheme_folds_case_and_rejects_unknown_keys():
    adapter = pydantic.TypeAdapter(dict[str, LinearScheme])
    assert adapter.validate_python({"layer": {"Format": "FP8"}}) == {"layer": LinearScheme(format="fp8")}
    with pytest.raises(pydantic.ValidationError, match="did you mean 'format'"):
        adapter.validate_python({"layer": {"formt": "fp8"}})


def test_linear_scheme_accepts_every_number_format():
    assert set(typing.get_args(LinearScheme.__annotations__["format"])) == {*FORMATS, "float"}


def test_override_with_other_format_resets_int4_settings():
    linear = {"format": "INT4", "group_size": 64, "weight_zero_point": True}
    recipe = Recipe.parse({"linear": linear, "head": {"format": "int8"}, "layers": {"*": {"format": "int4"}}})
    assert recipe.linear.weight_only
    assert recipe.linear.number_format.group_size == 64
    assert recipe.resolve_layer_schemes({"fc": 0}) == {"fc": recipe.linear}
    assert recipe.head == Recipe.parse({"linear": {"weight_only": True}}).linear
