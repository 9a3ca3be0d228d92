"""The fused losses against PyTorch's in float64. They run on the GPU if there is one."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from octavo import InputError
from octavo.ops.head import CHUNK_ROW_MULTIPLE, Head
from octavo.ops.loss import IGNORED, cross_entropy, kl_divergence

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Precision(NamedTuple):
    operand_dtype: torch.dtype
    logits_dtype: torch.dtype
    loss_tolerance: float
    gradient_tolerance: float


PRECISIONS = [
    pytest.param(Precision(torch.float32, torch.float32, 1e-6, 1e-5), id="float32"),
    pytest.param(Precision(torch.bfloat16, torch.float32, 1e-6, 0.01), id="bfloat16"),
    pytest.param(Precision(torch.bfloat16, torch.bfloat16, 1e-3, 0.04), id="bfloat16_logits"),
]


@pytest.fixture(autouse=True)
def use_minimum_chunk_size(monkeypatch):
    monkeypatch.setattr("octavo.ops.head.MAX_LOGITS_PER_CHUNK", {DEVICE.type: 1})


def create_head(num_tokens, vocab_size, dtype=torch.float32, hidden_size=32):
    return Head(
        hidden=torch.randn(num_tokens, hidden_size).to(DEVICE, dtype).requires_grad_(),
        weight=(0.4 * torch.randn(vocab_size, hidden_size)).to(DEVICE, dtype).requires_grad_(),
        bias=torch.randn(vocab_size).to(DEVICE, dtype).requires_grad_(),
    )


def get_leaves(head):
    return head.hidden, head.weight, head.bias


def copy_to_float64(head):
    return Head._make(None if x is None else x.detach().double().requires_grad_() for x in head)


def compute_dense_logits(head):
    return F.linear(head.hidden, head.weight, head.bias)


def assert_relative_error_below(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def assert_gradients_match(actual_loss, head, expected_loss, reference_head, tolerance):
    grad_output = torch.rand_like(expected_loss) + 0.5
    actual_gradients = torch.autograd.grad(actual_loss, get_leaves(head), grad_output.float())
    expected_gradients = torch.autograd.grad(expected_loss, get_leaves(reference_head), grad_output)
    for actual, expected in zip(actual_gradients, expected_gradients):
        assert_relative_error_below(actual, expected, tolerance)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize(
    ("num_tokens", "vocab_size"),
    [(1, 50401), pytest.param(131, 50401, marks=pytest.mark.slow), pytest.param(67, 128256, marks=pytest.mark.slow)],
)
def test_cross_entropy_and_gradients_match_float64(num_tokens, vocab_size, mean, precision):
    torch.manual_seed(num_tokens)
    head = create_head(num_tokens, vocab_size, precision.operand_dtype)
    targets = torch.randint(vocab_size, (num_tokens,), device=DEVICE)
    targets[1::5] = IGNORED
    targets[0] = vocab_size - 1
    reference_head = copy_to_float64(head)
    expected = F.cross_entropy(compute_dense_logits(reference_head), targets, reduction="mean" if mean else "none")

    actual = cross_entropy(head, targets, mean=mean, logits_dtype=precision.logits_dtype)
    assert_relative_error_below(actual, expected, precision.loss_tolerance)
    assert_gradients_match(actual, head, expected, reference_head, precision.gradient_tolerance)
    with torch.no_grad():
        actual = cross_entropy(head, targets, mean=mean, logits_dtype=precision.logits_dtype)
    assert_relative_error_below(actual, expected, 1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mean", [False, True])
def test_kl_divergence_and_gradients_match_float64(mean, precision):
    torch.manual_seed(0)
    head = create_head(70, 50401, precision.operand_dtype)
    teacher = create_head(70, 50401, precision.operand_dtype, hidden_size=48)
    ignored = torch.arange(70, device=DEVICE) % 3 == 0
    reference_head = copy_to_float64(head)
    log_probs = compute_dense_logits(reference_head).log_softmax(1)
    teacher_probs = compute_dense_logits(copy_to_float64(teacher)).softmax(1).detach()
    token_losses = F.kl_div(log_probs, teacher_probs, reduction="none").sum(1)
    expected = token_losses[~ignored].mean() if mean else token_losses.masked_fill(ignored, 0)

    actual = kl_divergence(head, teacher, ignored, mean=mean, logits_dtype=precision.logits_dtype)
    assert_relative_error_below(actual, expected, max(precision.loss_tolerance, 1e-5))
    assert_gradients_match(actual, head, expected, reference_head, precision.gradient_tolerance)


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize(("num_tokens", "vocab_size"), [(0, 100), (3, 50401), (65, 128256)])
def test_loss_and_gradients_are_zero_when_all_tokens_are_ignored(num_tokens, vocab_size, mean):
    head = create_head(num_tokens, vocab_size, torch.bfloat16)
    losses = cross_entropy(head, torch.full((num_tokens,), IGNORED, device=DEVICE), mean=mean)
    assert not losses.any()
    for gradient in torch.autograd.grad(losses.sum(), get_leaves(head)):
        assert not gradient.any()


class MaxTensorSizeRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.max_numel = max(self.max_numel, result.numel())
        return result


def test_largest_tensor_is_one_chunk_of_logits():
    head = create_head(1000, 3000)
    teacher = create_head(1000, 3000)
    with MaxTensorSizeRecorder() as recorder:
        kl_divergence(head, teacher).sum().backward()
        cross_entropy(head, torch.zeros(1000, dtype=torch.int32, device=DEVICE), mean=True).backward()
    assert recorder.max_numel == CHUNK_ROW_MULTIPLE * 3000


def test_second_backward_of_mean_loss_raises_runtime_error():
    loss = cross_entropy(create_head(2, 10), torch.tensor([0, 1], device=DEVICE), mean=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()


@pytest.mark.parametrize(
    ("targets", "message"),
    [([0, 10], "target 10 is outside"), ([-1, 0], "target -1 is outside"), ([0], r"shape \[2\].*got \[1\]")],
)
def test_invalid_targets_raise_input_error(targets, message):
    with pytest.raises(InputError, match=message):
        cross_entropy(create_head(2, 10), torch.tensor(targets, device=DEVICE))


def test_teacher_with_different_vocabulary_raises_input_error():
    with pytest.raises(InputError, match=r"\[2, 10\].*\[2, 11\]"):
        kl_divergence(create_head(2, 10), create_head(2, 11))
