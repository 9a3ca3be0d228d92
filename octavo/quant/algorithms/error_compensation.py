"""The least-squares correction of a weight for the errors that earlier quantized layers have added to its input.

Followed by GPTQ, it has the objective of GPTAQ and Qronos: the quantized layer, on the quantized model's input, should
give the float layer's output on the float model's input.
"""

import torch
from torch import Tensor, distributed

from octavo.quant.algorithms.gptq import compute_damped_cholesky
from octavo.quant.algorithms.observers import HessianObserver, compute_cross_moment

STEP_SIZE = 0.35  # of the distance to the least-squares weights; the full step overfits the quantization noise


class ErrorCompensator:
    """Accumulates the normal equations of the float32 `weight` ([out_features, in_features])."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._hessian_observer = HessianObserver()
        self._input_error_moment = weight.new_zeros(weight.shape[1], weight.shape[1])
        self._output_error_moment = torch.zeros_like(weight)

    @property
    def hessian(self) -> Tensor:
        """`x.T @ x` of the quantized model's input."""
        return self._hessian_observer.hessian

    def update(self, x: Tensor, input_error: Tensor, residual_error: Tensor | None = None) -> None:
        """Accumulate one batch. Each error is the float model's value minus the quantized model's.

        Args:
            x: The layer's input in the quantized model, [num_tokens, in_features].
            input_error: Shaped like `x`.
            residual_error: Of the tensor that the layer's output is added to, [num_tokens, out_features].
        """
        self._hessian_observer.update(x)
        input_error = input_error.to(x.dtype)
        if residual_error is None:  # multiplied by the weight once, after the last batch
            self._input_error_moment += compute_cross_moment(input_error, x)
        else:
            output_error = residual_error.addmm(input_error, self._weight.T.to(x.dtype))
            self._output_error_moment += compute_cross_moment(output_error, x)

    def all_reduce(self) -> None:
        """Sum the statistics over the ranks of the default process group."""
        for statistic in (self.hessian, self._input_error_moment, self._output_error_moment):
            distributed.all_reduce(statistic)

    def compute_weight(self) -> Tensor:
        """Return the weight moved by STEP_SIZE towards the least-squares solution."""
        error_moment = self._output_error_moment.addmm(self._weight, self._input_error_moment)
        correction = torch.cholesky_solve(error_moment.T.double(), compute_damped_cholesky(self.hessian)).T
        return self._weight + STEP_SIZE * correction.float()
