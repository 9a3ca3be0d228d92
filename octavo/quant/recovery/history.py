"""The held-out KL divergences of a recovery."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass
class KLHistory:
    input_kl: float  # of the artifact before recovery
    kl_by_step: dict[int, float]  # step 0 is after the refit; infinite where training has diverged

    @property
    def last_step(self) -> int:
        return max(self.kl_by_step)

    @property
    def best_step(self) -> int | None:
        """The earliest step with the lowest KL, or None if no step improves on the input artifact."""
        step = min(self.kl_by_step, key=self.kl_by_step.__getitem__)
        return step if self.kl_by_step[step] < self.input_kl else None

    @property
    def best_kl(self) -> float:
        return min(self.input_kl, *self.kl_by_step.values())

    def to_json(self) -> dict[str, Any]:
        """Return the JSON form, in which an infinite KL is null."""
        kl_by_step = {str(step): kl if math.isfinite(kl) else None for step, kl in self.kl_by_step.items()}
        return {"input_kl": self.input_kl, "kl_by_step": kl_by_step}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "KLHistory":
        kl_by_step = {int(step): math.inf if kl is None else kl for step, kl in content["kl_by_step"].items()}
        return cls(content["input_kl"], kl_by_step)
