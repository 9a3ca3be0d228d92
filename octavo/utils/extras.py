"""Optional dependencies."""

from importlib.util import find_spec

from octavo.errors import InputError


def require_extra(extra: str, *module_names: str) -> None:
    """Raise `InputError` unless the modules of Octavo's optional dependency group `extra` are installed."""
    missing_modules = [name for name in module_names if find_spec(name) is None]
    if missing_modules:
        raise InputError(f"{missing_modules[0]} is not installed; install Octavo with its extra: octavo[{extra}]")
