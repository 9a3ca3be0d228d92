"""Post-training quantization and inference evaluation: calibrate, export, generate, benchmark and score."""

import importlib
from typing import TYPE_CHECKING, Any

from octavo.errors import InputError
from octavo.version import __version__

if TYPE_CHECKING:
    from octavo.runtime.loader import load
    from octavo.runtime.model import Model
    from octavo.workflow.bench import bench
    from octavo.workflow.calibrate import calibrate
    from octavo.workflow.compare import compare
    from octavo.workflow.dump import dump
    from octavo.workflow.eval import eval
    from octavo.workflow.export import export
    from octavo.workflow.gate import gate
    from octavo.workflow.generate import generate
    from octavo.workflow.inspect import inspect
    from octavo.workflow.loadgen import loadgen
    from octavo.workflow.mix import mix
    from octavo.workflow.perplexity import perplexity
    from octavo.workflow.predict import predict
    from octavo.workflow.recover import recover
    from octavo.workflow.run import run
    from octavo.workflow.score import score
    from octavo.workflow.serve import serve
    from octavo.workflow.submission import submission

__all__ = [
    "InputError",
    "Model",
    "__version__",
    "bench",
    "calibrate",
    "compare",
    "dump",
    "eval",
    "export",
    "gate",
    "generate",
    "inspect",
    "load",
    "loadgen",
    "mix",
    "perplexity",
    "predict",
    "recover",
    "run",
    "score",
    "serve",
    "submission",
]
_RUNTIME_MODULES = {"Model": "octavo.runtime.model", "load": "octavo.runtime.loader"}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import octavo` does not import PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    module_name = _RUNTIME_MODULES.get(name, f"octavo.workflow.{name}")
    return getattr(importlib.import_module(module_name), name)


def __dir__() -> list[str]:
    return __all__
