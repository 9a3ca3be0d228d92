"""`InputError`, and validators of option values that raise it."""

import math
import numbers
from collections.abc import Collection


class InputError(ValueError):
    """An argument or input file is invalid. The CLI prints the message and exits with status 2."""


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of: {', '.join(map(str, choices))}; got {value!r}")


def require_finite_numbers(**values: object) -> None:
    """Validate that each value is None or a finite real number."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(f"{name} must be a finite number, got {value!r}")


def require_positive(**values: float | None) -> None:
    """Validate that each value is None or a finite number greater than 0."""
    require_finite_numbers(**values)
    for name, value in values.items():
        if value is not None and value <= 0:
            raise InputError(f"{name} must be greater than 0, got {value}")


def require_integers(minimum: int, /, **values: object) -> None:
    """Validate that each value is None or an integer of at least `minimum`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= minimum):
            raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")
