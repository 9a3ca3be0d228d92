"""An unpickler for MLPerf's OpenOrca DataFrame. A pickle can call any function, so its globals are allowlisted."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from octavo.utils.text_io import MAX_DATA_BYTES, open_binary

_ALLOWED_GLOBALS = {
    "builtins": {"slice"},
    "numpy": {"dtype"},
    "numpy._core.numeric": {"_frombuffer"},
    "pandas": {"DataFrame", "Index", "RangeIndex"},
    "pandas._libs.internals": {"_unpickle_block"},
    "pandas.core.frame": {"DataFrame"},
    "pandas.core.indexes.base": {"Index", "_new_Index"},
    "pandas.core.indexes.range": {"RangeIndex"},
    "pandas.core.internals.managers": {"BlockManager"},
}
# Calling `ndarray` could reinterpret raw bytes as object pointers. NumPy's own pickles only pass it to `_reconstruct`.
_SUBSTITUTED_GLOBALS = {
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # renamed in NumPy 2
        if (module, name) in _SUBSTITUTED_GLOBALS:
            return _SUBSTITUTED_GLOBALS[module, name]
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not in the allowlist; save the data as Parquet")
        return super().find_class(module, name)


def read_pickled_frame(path: Path) -> Any:
    """Return the DataFrame in `path`. A corrupt pickle can raise any exception."""
    import pandas as pd

    if path.stat().st_size > MAX_DATA_BYTES:
        raise ValueError(f"the file exceeds the limit of {MAX_DATA_BYTES / 1e6:,.0f} MB")
    with open_binary(path) as file:
        frame = _RestrictedUnpickler(file).load()
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"the file holds a {type(frame).__name__}")
    return frame
