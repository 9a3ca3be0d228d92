"""The `Task` interface: rows of data to LoadGen samples, and LoadGen responses to scores."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from octavo.data import SAMPLE, ColumnMapper, DataSource, Field, Row, describe_data, resolve_source
from octavo.data.id_lists import select_rows_by_id
from octavo.data.sources import IN_MEMORY_LABEL, is_bundled_sample
from octavo.errors import InputError, require_integers
from octavo.generators.search import Decoding
from octavo.language.layers import OutputType
from octavo.mlperf.benchmarks import Benchmark
from octavo.mlperf.metrics.scores import Scores
from octavo.ops.step import Sample

EVALUATION_SPLIT = "validation"
CALIBRATION_SPLIT = "train"
NO_TEMPLATE = "none"

Value = TypeVar("Value")


class Task(ABC):
    """A benchmark's preprocessing and scoring, bound to validated rows and a tokenizer. Create one with `load`."""

    benchmark: ClassVar[Benchmark]
    output_type: ClassVar[OutputType]  # what a response holds; equals the model's
    fields: ClassVar[dict[str, Field]]  # the primary input comes first
    sample_file: ClassVar[str]  # the bundled evaluation rows
    hub_dataset: ClassVar[str | None] = None  # "owner/name:config"
    id_list_split: ClassVar[str] = CALIBRATION_SPLIT  # the split that MLPerf's calibration list refers to
    decoding: ClassVar[Decoding | None] = None  # None for an encoder
    extra_vocab_size: ClassVar[int] = 0  # ids that MLPerf's reference model has beyond its tokenizer's

    def __init__(
        self,
        rows: list[Row],
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        config: Any = None,
        data: str = IN_MEMORY_LABEL,
    ) -> None:
        """`vocab_size` is the model's, which may exceed the tokenizer's. `data` labels the rows' source.

        `config` is the model's. Only an `EncoderTask` needs it, for the labels and the length limit.
        """
        self.rows = rows
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size or len(tokenizer) + self.extra_vocab_size
        self.config = config
        self.data = data

    @classmethod
    def load(
        cls,
        data: DataSource | None,
        tokenizer: Any,
        *,
        columns: Mapping[str, str] | None = None,
        row_limit: int | None = None,
        vocab_size: int | None = None,
        config: Any = None,
        require_references: bool = True,
    ) -> Self:
        """Read the first `row_limit` rows of `data`, and validate the rows, the references and the tokenizer.

        `data=None` is the benchmark's own dataset. References are read only with `require_references`.
        """
        require_integers(1, samples=row_limit)
        if data is None:
            data = cls.get_hub_source(EVALUATION_SPLIT, option="--data")
        source = resolve_source(data, cls.sample_file)
        mapper = cls.create_mapper(columns, read_references=require_references)
        rows = list(itertools.islice(mapper.iter_rows(source), row_limit))
        return cls(rows, tokenizer, vocab_size=vocab_size, config=config, data=describe_data(source))

    @classmethod
    def get_hub_source(cls, split: str, *, option: str) -> str:
        """Return `split` of the benchmark's own dataset. `option` is the CLI option that replaces it."""
        if cls.hub_dataset is None:
            raise InputError(f"the {cls.benchmark.name} dataset is not on the hub; give {option} a file, or `{SAMPLE}`")
        return f"{cls.hub_dataset}:{split}"

    @classmethod
    def get_fields(cls, columns: Mapping[str, str] | None) -> dict[str, Field]:
        """Return the fields to read, given the user's `columns`."""
        return cls.fields

    @classmethod
    def create_mapper(cls, columns: Mapping[str, str] | None, *, read_references: bool) -> ColumnMapper:
        return ColumnMapper(cls.get_fields(columns), columns, read_references=read_references)

    @classmethod
    def create_calibration_mapper(cls, source: DataSource, columns: Mapping[str, str] | None) -> ColumnMapper:
        """Create a mapper that requires only the primary input."""
        fields = {
            name: field._replace(required=index == 0)
            for index, (name, field) in enumerate(cls.get_fields(columns).items())
        }
        # The bundled calibration rows serve every benchmark, so each benchmark leaves some column unread.
        if is_bundled_sample(source):
            return ColumnMapper(fields, columns, read_references=False, on_unused_input="ignore")
        return ColumnMapper(fields, columns, read_references=False)

    @classmethod
    def select_samples(
        cls, rows: Iterable[Row], ids: Sequence[str], tokenizer: Any, source_name: str, config: Any = None
    ) -> list[Sample]:
        """Return the samples that the `ids` of a calibration list select from `rows`."""
        return cls(select_rows_by_id(rows, ids, source_name), tokenizer, config=config).samples

    @classmethod
    def get_unavailable_metrics(cls) -> dict[str, str]:
        """Map each metric that cannot be computed on this machine to the reason."""
        return {}

    @property
    def template(self) -> str:
        """The name of the prompt template that `samples` applies."""
        return self.benchmark.name

    @property
    @abstractmethod
    def samples(self) -> list[Sample]:
        """The model's inputs, in the order of LoadGen's sample indices."""

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    @property
    def row_indices(self) -> list[int]:
        """The index of each sample's row. A long row may have several consecutive samples."""
        return list(range(len(self.rows)))

    @property
    def has_references(self) -> bool:
        return any(row["output"] is not None for row in self.rows)

    @abstractmethod
    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        """Score one LoadGen response per sample. `dtype` is the responses' element type, if it is known."""

    def group_by_row(self, values: Sequence[Value]) -> list[list[Value]]:
        """Split `values`, one per sample, into a list for each row."""
        groups: list[list[Value]] = [[] for _ in self.rows]
        for row_index, value in zip(self.row_indices, values, strict=True):
            groups[row_index].append(value)
        return groups

    def _get_references(self) -> list[Any]:
        references = [row["output"] for row in self.rows]
        if None in references:
            raise ValueError("a task that was loaded with require_references=False cannot be scored")
        return references
