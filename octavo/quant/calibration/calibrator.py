"""The contract between a calibrator and the block that runs its passes over the calibration data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import fx

from octavo.quant.algorithms.observers import Observer


class Observation(NamedTuple):
    """A request to update `observer` with the value of `node` in every batch of one pass."""

    node: fx.Node
    observer: Observer


# Called at the start of a pass, when the observers of all earlier passes have seen every batch.
PassSetup = Callable[[], list[Observation]]


class Calibrator(Protocol):
    """Computes qparams from observed activations. A block runs the n-th pass of all its calibrators together."""

    @property
    def passes(self) -> list[PassSetup]:
        """A new list with one entry per pass, in order. A calibrator that needs no data has none.

        Do not store the list: its bound methods would form a reference cycle that keeps the block's weights in memory.
        """


def count_passes(calibrators: Sequence[Calibrator]) -> int:
    return max((len(calibrator.passes) for calibrator in calibrators), default=0)


def start_pass(calibrators: Sequence[Calibrator], pass_index: int) -> list[Observation]:
    """Set up pass `pass_index` of every calibrator that has one, and return their observations."""
    observations = []
    for calibrator in calibrators:
        if pass_index < len(calibrator.passes):
            observations += calibrator.passes[pass_index]()
    return observations
