"""Wall-clock timing of the baselines."""

import statistics
import timeit
from collections.abc import Callable


def measure_median_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Time `function`, which must wait for its device work, with garbage collection enabled as in normal use."""
    return statistics.median(timeit.repeat(function, setup="gc.enable()", number=1, repeat=repeats))
