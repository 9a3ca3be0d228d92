"""The `targets` and `ignore` lists of a config, whose entries are layer names, `re:` patterns or class names."""

import re
from collections.abc import Collection, Sequence
from enum import IntEnum

from octavo.errors import InputError
from octavo.quant.graph.traced_model import TracedModel

LINEAR_CLASS = "Linear"
PATTERN_PREFIX = "re:"
FUSED_QKV_NAME = "qkv_proj"


class TargetMatch(IntEnum):
    """How a list of targets selects a layer, from the lowest precedence to the highest."""

    NONE = 0
    CLASS_NAME = 1
    PATTERN = 2
    LAYER_NAME = 3


def match_targets(name: str, targets: Sequence[str]) -> TargetMatch:
    """Return the most specific way in which `targets` select the linear layer `name`."""
    if name in targets:
        return TargetMatch.LAYER_NAME
    patterns = [target.removeprefix(PATTERN_PREFIX) for target in targets if target.startswith(PATTERN_PREFIX)]
    try:
        if any(re.match(pattern, name) for pattern in patterns):
            return TargetMatch.PATTERN
    except re.error as error:
        raise InputError(f"the target pattern {error.pattern!r} is invalid: {error}") from error
    return TargetMatch.CLASS_NAME if LINEAR_CLASS in targets else TargetMatch.NONE


def list_targets(names: Collection[str], traced: TracedModel) -> list[str]:
    """Return targets that select exactly the layers `names`, which hold all or none of an attention's projections.

    The three projections become one pattern that also matches their fused layer, which vLLM's GPT-J does not associate
    with the separate names.
    """
    targets = {name: name for name in names}
    for attention in traced.attentions.values():
        projections = [attention.q_proj.name, attention.k_proj.name, attention.v_proj.name]
        if attention.q_proj.name in targets:
            suffixes = [name.removeprefix(f"{attention.name}.") for name in projections]
            pattern = rf"{PATTERN_PREFIX}{re.escape(attention.name)}\.({'|'.join(suffixes)}|{FUSED_QKV_NAME})$"
            targets |= dict.fromkeys(projections, pattern)
    return list(dict.fromkeys(targets.values()))
