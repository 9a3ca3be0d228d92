"""Caches weights in the layouts that CPU kernels need. This is the only module that reads `Tensor._version`."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Prepacked = TypeVar("Prepacked")


class _Entry(NamedTuple):
    state: list[Any]  # the `_get_state` of each argument
    arguments: tuple[Any, ...]  # keeps the other tensors alive, so that their ids are not reused
    prepacked: Any


class PrepackCache(Generic[Prepacked]):
    """Keeps `prepack(weight, *arguments)` until `weight` is freed, or any argument is modified or replaced.

    In-place writes to a tensor that was created in inference mode are not detected, because it has no version counter.
    """

    def __init__(self, prepack: Callable[..., Prepacked]) -> None:
        self._prepack = prepack
        self._entries = WeakTensorKeyDictionary()  # weight -> _Entry

    def get_prepacked(self, weight: Tensor, *arguments: Any) -> Prepacked:
        state = [_get_state(argument) for argument in (weight, *arguments)]
        entry = self._entries.get(weight)
        if entry is None or entry.state != state:
            entry = _Entry(state, arguments, self._prepack(weight, *arguments))
            self._entries[weight] = entry
        return entry.prepacked


def _get_state(argument: Any) -> Any:
    """Return a value that changes when `argument` is modified or replaced."""
    if not isinstance(argument, Tensor):
        return argument
    version = 0 if argument.is_inference() else argument._version
    return id(argument), version
