"""How a model's outputs define the distributions whose KL divergence sensitivity analysis measures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from octavo.ops.head import Head


@dataclass(frozen=True)
class EncoderOutput:
    """The meaning of an encoder's output rows.

    Attributes:
        output_type: With `span`, each column is a distribution over the tokens. With `classes`, each row is one over
            the labels, or a single logit of a binary label. An `embedding` is normalized, and is the mean of a Gaussian
            with unit variance, which makes the KL divergence 1 minus the cosine similarity.
        pool: Differentiably reduces one sample's [num_tokens, width] rows to the predicted rows. None keeps all.
    """

    output_type: Literal["span", "classes", "embedding"] = "span"
    pool: Callable[[Tensor], Tensor] | None = None

    def create_predictions(self, rows: Tensor) -> Head:
        """Return one sample's predictions, one per row: logits, or a unit-norm embedding."""
        width = rows.shape[1]
        rows = rows.float() if self.pool is None else self.pool(rows.float()).reshape(-1, width)
        if self.output_type == "span":
            return Head(rows.T, weight=None)
        if self.output_type == "embedding":
            return Head(F.normalize(rows, dim=1), weight=None)
        return Head(F.pad(rows, (1, 0)) if width == 1 else rows, weight=None)
