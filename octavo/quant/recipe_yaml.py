"""Reading a recipe's YAML file, with size limits and no duplicate keys."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from octavo.errors import InputError
from octavo.utils.text_io import read_text

MAX_BYTES = 10**6
MAX_VALUES = 50_000
MAX_DEPTH = 16


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects keys that are equal after case folding. PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            key_counts = Counter(str(key.value).lower() for key, _ in node.value)
            duplicates = [key for key, count in key_counts.items() if count > 1]
            if duplicates:
                raise InputError(f"the key {duplicates[0]!r} is given twice")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Parse the YAML file `path`. Raises `InputError` if it is invalid or exceeds a limit."""
    text = read_text(path, MAX_BYTES)
    try:
        _validate_expanded_size(text)
        return yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: an invalid date, or an integer with too many digits
        raise InputError(str(error)) from error


def _validate_expanded_size(text: str) -> None:
    """Enforce MAX_VALUES and MAX_DEPTH with aliases expanded: a few lines can expand to billions of values."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor, and `value_count` before the collection
    for event in yaml.parse(text, _UniqueKeyLoader):
        if isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            value_count += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            value_count += 1
            anchor_sizes[event.anchor] = MAX_VALUES  # an alias to a collection that is still open is recursive
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, initial_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - initial_count
        if value_count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise InputError(f"the file exceeds the limits of {MAX_VALUES:,} values and {MAX_DEPTH} levels of nesting")
