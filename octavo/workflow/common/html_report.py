"""The HTML reports of `inspect`, `run` and `compare`: self-contained files, with no script or external resource."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import jinja2
import yaml

_MAX_TICK_INTERVALS = 5
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_ENVIRONMENT.filters["log10"] = math.log10
_ENVIRONMENT.filters["yaml"] = functools.partial(yaml.safe_dump, sort_keys=False)


def render_report(title: str, inspection: Mapping[str, Any], run: Mapping[str, Any] | None = None) -> str:
    """Render the result of `inspect` and, if given, that of `run`. All text is escaped."""
    layers_by_depth = sorted(inspection["layers"], key=lambda layer: _get_depth(layer["name"]))
    template = _ENVIRONMENT.get_template("report.html")
    return template.render(inspection, title=title, run=run, layers_by_depth=layers_by_depth)


def render_comparison(comparison: Mapping[str, Any]) -> str:
    """Render the result of `compare`. All text is escaped."""
    title = comparison["provenance"]["model"] or comparison["benchmark"]
    template = _ENVIRONMENT.get_template("comparison.html")
    return template.render(comparison, title=title, list_ticks=_list_linear_ticks)


def _list_linear_ticks(max_value: float) -> list[float]:
    """Return up to 7 multiples of 1, 2 or 5 times a power of ten, from 0 to beyond `max_value`."""
    power = 10 ** math.floor(math.log10(max_value / _MAX_TICK_INTERVALS))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * _MAX_TICK_INTERVALS >= max_value)
    return [index * step for index in range(math.floor(max_value / step) + 2)]


def _get_depth(layer_name: str) -> float:
    """Return the block index in `layer_name`, or infinity for the head."""
    match = re.search(r"\.(\d+)\.", layer_name)
    return int(match[1]) if match else math.inf
