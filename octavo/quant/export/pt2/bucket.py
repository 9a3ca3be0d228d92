"""The static shapes of programs exported at qlevels 1 to 3."""

import math
from dataclasses import dataclass

from octavo.errors import require_choice, require_integers
from octavo.ops.step import CACHE_TYPES, PAGE_SIZE, Paging


@dataclass(frozen=True)
class Bucket:
    """The field names are keys of `export.json`, and options of the `export` command.

    Attributes:
        tokens: The row count of the prefill program, or of an encoder's program.
        sequences: The row count of the decode program, and the number of sequences in the KV cache.
        context: The maximum sequence length.
        cache: "paged", or "preallocated" for one page per sequence.
    """

    tokens: int
    sequences: int
    context: int
    cache: str

    def __post_init__(self) -> None:
        require_integers(1, tokens=self.tokens, sequences=self.sequences, context=self.context)
        require_choice("cache", self.cache, CACHE_TYPES)

    @property
    def padded_context(self) -> int:
        return math.ceil(self.context / PAGE_SIZE) * PAGE_SIZE

    @property
    def paging(self) -> Paging:
        page_size = PAGE_SIZE if self.cache == "paged" else self.padded_context
        pages_per_sequence = self.padded_context // page_size
        return Paging(
            num_pages=self.sequences * pages_per_sequence, page_size=page_size, pages_per_sequence=pages_per_sequence
        )
