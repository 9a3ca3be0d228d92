"""The four qlevels against the float model and against each other."""

import operator

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import fx

import octavo
from octavo import ops
from octavo.perf.workloads import WORKLOADS
from octavo.quant.graph.analysis import find_calls
from octavo.quant.graph.tracing import trace
from octavo.quant.lowering.lower import lower
from tests import tiny
from tests.support.oracles import compute_kl, compute_logits

PROMPTS = tiny.sample_prompts(*[150] * 12, 1)
INTEGER_ATTENTION = {"scale": "head", "query": "static", "zero_point": True, "probabilities": "int8"}
MAX_KL_OF_4_BIT_FORMATS = {"nvfp4": 0.03, "int4": 0.05, "mxfp4": 0.05}
RECIPES = [
    *((architecture, recipe) for architecture in tiny.ARCHITECTURES for recipe in ("default", "static")),
    ("gptj", "mlperf"),
    ("bert", {"linear": {"hadamard": 32, "rounding": "gptq"}, "attention": {"scale": "head"}, "head": {}}),
    ("llama", {"linear": {"scale": "static", "zero_point": True, "percentile": 99.99, "smoothing": 1}, "head": {}}),
    (
        "llama",
        {"attention": {"format": "float"}, "layers": {"*.0.*": {"format": "float"}, "*up_proj": {"smoothing": 0.3}}},
    ),
    ("gptj", {"linear": {"format": "fp8"}, "attention": {"format": "fp8"}}),
    ("llama", {"linear": {"format": "fp8-block", "hadamard": 32}, "attention": {"scale": "rotated"}}),
    ("bert", {"linear": {"format": "fp8-block"}, "attention": {"scale": "rotated", "query": "static"}, "head": {}}),
    ("gptj", {"linear": {"weight_only": True, "smoothing": 0.5}, "layers": {"-1": {"format": "mxfp8"}}}),
    ("llama", {"linear": {"weight_only": True}, "layers": {"*.1.*.q_proj": {"format": "nvfp4"}}}),
    ("bert", {"linear": {"format": "nvfp4", "smoothing": "search", "weight_range": "mse", "rounding": "gptq"}}),
    ("llama", {"attention": {"scale": "token"}}),
    ("llama", {"layers": {"0": {"format": "mxfp4", "weight_only": True}, "*.1.*.o_proj": {"format": "mxfp4"}}}),
    ("bert", {"attention": {"scale": "token", "query": "static"}}),
    ("gptj", {"linear": {"format": "int4", "group_size": 32, "smoothing": 0.5}, "head": {}}),
    (
        "llama",
        {
            "linear": {"format": "int4"},
            "layers": {"*.0.*.up_proj": {"group_size": 64}, "*.1.*.v_proj": {"format": "int8"}},
        },
    ),
    ("gptj", {"attention": INTEGER_ATTENTION, "gelu": "erf"}),
    ("bert", {"attention": INTEGER_ATTENTION | {"probabilities": "bfloat16"}, "gelu": "tanh"}),
]


class QuantizedInputRecorder(fx.Interpreter):
    """Records the quantized inputs of the linear layers, which every qlevel computes in the same order.

    With `substitutes`, execution continues from those instead, so that rounding differences do not accumulate.
    """

    def __init__(self, module, substitutes=None):
        super().__init__(module)
        self.inputs = []
        self._substitutes = substitutes

    def run_node(self, node):
        value = super().run_node(node)
        if not is_quantized_linear_input(node):
            return value
        self.inputs.append(value)
        return value if self._substitutes is None else self._substitutes[len(self.inputs) - 1]


def get_max_kl(recipe):
    limits = [limit for format_name, limit in MAX_KL_OF_4_BIT_FORMATS.items() if format_name in str(recipe)]
    return max(limits, default=0.01)


def is_quantized_linear_input(node):
    users = [user for user in node.users if user.kwargs.get("codes") is node and node.op != "get_attr"]
    consumers = [next(iter(user.users)) if user.target is ops.dequantize else user for user in users]
    return any("weight" in consumer.kwargs for consumer in consumers)


@pytest.fixture(scope="module")
def float_logits(checkpoints):
    return {name: compute_logits(octavo.load(path, device="cpu"), PROMPTS) for name, path in checkpoints.items()}


@pytest.mark.parametrize(("architecture", "recipe"), RECIPES, ids=str)
def test_qlevels_agree_end_to_end(architecture, recipe, checkpoints, float_logits, tmp_path):
    octavo.calibrate(checkpoints[architecture], tmp_path, calibration="sample", recipe=recipe)
    expected = float_logits[architecture]

    def measure_kl(**options):
        model = octavo.load(tmp_path, **options)
        return compute_kl(expected, compute_logits(model, PROMPTS), model.is_causal)

    transformed = compute_logits(octavo.load(tmp_path, qlevel=1, device="cpu"), PROMPTS)
    assert (transformed - expected).abs().max() < 1e-4 * expected.abs().max()
    fake_quant_kl = measure_kl(qlevel=2, device="cpu")
    assert 0 < fake_quant_kl < get_max_kl(recipe)
    for qlevel in (3, 4):  # on the GPU if there is one, so that this also compares the devices
        assert measure_kl(qlevel=qlevel, dtype="float32") == pytest.approx(fake_quant_kl, rel=0.2)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_qlevels_agree_within_one_lsb_per_operator(architecture, artifacts):
    def record_inputs(qlevel, substitutes=None):
        model = octavo.load(artifacts[architecture], qlevel=qlevel, device="cpu")
        recorder = QuantizedInputRecorder(model.graph, substitutes)
        model.compute_logits(tiny.sample_prompts(300)[0], recorder.run)
        return recorder.inputs

    expected_inputs = record_inputs(qlevel=2)
    assert len(expected_inputs) >= 6
    for qlevel in (3, 4):
        for actual, expected in zip(record_inputs(qlevel, expected_inputs), expected_inputs, strict=True):
            difference = (actual.int() - expected.int()).abs()
            assert difference.max() <= 1
            assert difference.float().mean() < 0.005


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_qlevel_4_leaves_only_kernels_in_blocks(architecture, artifacts):
    targets = [node.target for node in octavo.load(artifacts[architecture]).graph.graph.nodes]
    assert targets.count(ops.linear) + targets.count(F.linear) == 2 * 4 + 1  # four GEMMs per block, and the head
    assert targets.count(F.linear) <= 1  # a float head
    assert not {ops.activation, ops.norm, ops.rope, ops.quantize, ops.store, operator.mul} & set(targets)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_lower_does_not_modify_its_inputs(architecture, artifacts):
    model = octavo.load(artifacts[architecture], device="cpu")
    traced = trace(model.checkpoint.model)
    qparams = model.artifact.qparams
    graph_text = str(traced.graph)
    content_hash = model.artifact.content_hash
    for qlevel in (2, 3, 4):
        lowered = lower(traced, model.checkpoint.weights, qparams, qlevel, model.device, model.dtype)
    assert str(traced.graph) == graph_text
    assert model.artifact.content_hash == content_hash
    assert lowered.graph.code == model.graph.code
    assert not lowered.needs_host


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_static_recipe_computes_no_dynamic_scale(architecture, checkpoints, tmp_path):
    octavo.calibrate(checkpoints[architecture], tmp_path, calibration="sample", calibration_samples=2, recipe="static")
    graph = octavo.load(tmp_path, qlevel=3).graph.graph
    assert find_calls(graph, ops.quantize)
    assert not find_calls(graph, ops.dynamic_scale)


@pytest.mark.parametrize(
    ("recipe", "needs_host"),
    [({"attention": INTEGER_ATTENTION}, True), ({"linear": {"format": "mxfp8"}}, False)],
    ids=["attention", "mxfp8"],
)
def test_scheme_without_kernel_generates_and_is_reported_as_simulated(recipe, needs_host, checkpoints, tmp_path):
    (warning,) = octavo.calibrate(checkpoints["llama"], tmp_path, calibration="sample", recipe=recipe)["warnings"]
    assert "kernel" in warning
    model = octavo.load(tmp_path)
    result = model.generate("The town", max_new_tokens=3, min_new_tokens=3, beams=2)
    assert result["kernels"] == "simulated"
    assert len(result["outputs"][0]["tokens"]) == 3
    assert model.lowered.needs_host == needs_host


def test_quantized_head_leaves_tied_embedding_in_float(tmp_path):
    reference = tiny.build_model("llama", tie_word_embeddings=True)
    tokenizer = tiny.build_tokenizer(True)
    octavo.calibrate(
        reference, tmp_path, calibration="sample", calibration_samples=2, recipe={"head": {}}, tokenizer=tokenizer
    )
    weights = octavo.load(tmp_path).checkpoint.weights
    assert weights["lm_head.weight"].dtype == torch.int8
    assert torch.equal(weights["model.embed_tokens.weight"], reference.model.embed_tokens.weight)


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["bert-large", "gptj-6b", "llama-8b"])
def test_gpu_matches_cpu_at_full_width(name, tmp_path):
    workload = WORKLOADS[name]
    depth_key = "n_layer" if "n_layer" in workload.config else "num_hidden_layers"
    config = transformers.AutoConfig.for_model(**workload.config | {depth_key: 2, "vocab_size": tiny.VOCAB_SIZE})
    is_causal = workload.decoding is not None
    model_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForQuestionAnswering
    with torch.device("cuda"):
        reference = model_class.from_config(config, dtype=torch.bfloat16).eval()
    prompts = tiny.sample_prompts(*[70] * (3 if is_causal else 40))
    octavo.calibrate(reference, tmp_path, calibration="sample", tokenizer=tiny.build_tokenizer(is_causal))
    expected = compute_logits(octavo.load(reference, dtype="float32"), prompts)

    def measure_kl(device):
        return compute_kl(expected, compute_logits(octavo.load(tmp_path, device=device), prompts), is_causal)

    assert measure_kl("cuda") == pytest.approx(measure_kl("cpu"), rel=0.2)
