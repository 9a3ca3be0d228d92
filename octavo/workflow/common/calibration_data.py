"""The token sequences that a model is calibrated, inspected or trained on, with their `data` and `template` labels."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from octavo import defaults
from octavo.data import SAMPLE, ColumnMapper, DataSource, Row, describe_data, read_corpus, resolve_source
from octavo.data.corpus import PLAIN_TEXT_FIELDS
from octavo.data.id_lists import read_id_list, select_rows_by_id
from octavo.data.prompts import has_prompt_columns
from octavo.data.records import PLAIN_TEXT_COLUMN, Record, format_source, iter_records
from octavo.data.sources import is_bundled_sample, list_text_files
from octavo.data.tables import normalize_column_name
from octavo.errors import InputError, require_choice, require_integers
from octavo.language.tokenizer import encode_prompt
from octavo.mlperf.tasks import TASKS, Task
from octavo.mlperf.tasks.base import CALIBRATION_SPLIT, NO_TEMPLATE
from octavo.mlperf.tasks.custom import CustomTask, encode_prompt_row, get_template_name
from octavo.ops.step import Sample
from octavo.runtime.model import Model
from octavo.utils.hashing import hash_value
from octavo.utils.text_io import PathLike

HELD_OUT_LENGTH = 256
MAX_CHARACTERS_PER_TOKEN = 20  # an upper bound on a text's average, which limits how much of a corpus is read
MAX_CORPUS_TOKENS = 20 * 10**6
CALIBRATION_SAMPLE_FILE = "calibration.jsonl"
CORPUS_SAMPLE_FILE = "articles.jsonl"


class SampleSet(NamedTuple):
    samples: list[Sample]
    data: str
    template: str  # an MLPerf benchmark's name, "chat" or "none"
    ids_hash: str | None = None  # identifies the calibration list that selected the samples


class TokenWindows(NamedTuple):
    windows: list[list[int]]
    data: str
    template: str = NO_TEMPLATE


def select_task(
    model: Model, benchmark: str | None, data: DataSource | None = None, columns: Mapping[str, str] | None = None
) -> type[Task]:
    """Return the task of `benchmark`, or else the default for the model and the first row of `data`.

    `data` must be readable more than once.
    """
    if benchmark is not None:
        compatible_tasks = _get_compatible_tasks(model)
        require_choice(f"the benchmark for {model.checkpoint.name}", benchmark.lower(), compatible_tasks)
        return compatible_tasks[benchmark.lower()]
    if model.is_causal and data is not None:
        first_record, _ = _peek_records(resolve_source(data, CORPUS_SAMPLE_FILE), columns or {})
        if has_prompt_columns(first_record, columns):
            return CustomTask
    return TASKS[model.checkpoint.architecture.default_benchmark]


def load_calibration_samples(
    model: Model,
    data: DataSource | None,
    *,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    ids: PathLike | None = None,
    count: int | None = None,
    max_length: int = defaults.CALIBRATION_MAX_LENGTH,
) -> SampleSet:
    """Load the first `count` samples of `data`, or of the list `ids`, each truncated to `max_length` tokens.

    `data=None` is the benchmark's own dataset. A decoder's rows get a prompt template only if `benchmark` is given
    or they have a benchmark's columns; text files and bare strings never do. Messages get the chat template.
    """
    require_integers(1, calibration_samples=count, max_length=max_length)
    task_class = select_task(model, benchmark)
    if data is None:
        split = CALIBRATION_SPLIT if ids is None else task_class.id_list_split
        data = task_class.get_hub_source(split, option="--calibration")
    source = resolve_source(data, CALIBRATION_SAMPLE_FILE)
    max_length = min(max_length, model.limits.max_model_len)
    listed_ids = None if ids is None else read_id_list(Path(ids))
    selected_ids = None if listed_ids is None else listed_ids[:count]
    sample_count = len(selected_ids) if selected_ids else count or defaults.CALIBRATION_SAMPLES

    if model.is_causal and ids is None and list_text_files(source):
        samples = _split_corpus(model, source, sample_count, max_length)
        template = NO_TEMPLATE
    else:
        samples, template = _load_row_samples(
            model, source, benchmark=benchmark, columns=columns, ids=selected_ids, row_limit=sample_count
        )
    if not samples:
        raise InputError(f"{format_source(source)} is empty")
    samples = [sample._replace(tokens=sample.tokens[:max_length]) for sample in samples[:sample_count]]
    for sample in samples:
        model.limits.check(sample.tokens)
    ids_hash = None if listed_ids is None else hash_value(sorted(listed_ids))
    return SampleSet(samples, describe_data(source), template, ids_hash)


def load_held_out_samples(
    model: Model,
    data: DataSource | None,
    *,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    count: int = defaults.HELD_OUT_SAMPLES,
) -> SampleSet:
    """Load `count` short samples. The default is the bundled evaluation rows, which no calibration row overlaps."""
    require_integers(1, samples=count)
    source = resolve_source(SAMPLE if data is None else data, select_task(model, benchmark).sample_file)
    return load_calibration_samples(
        model, source, benchmark=benchmark, columns=columns, count=count, max_length=HELD_OUT_LENGTH
    )


def load_token_windows(
    model: Model, data: DataSource, *, window: int, count: int | None = None, columns: Mapping[str, str] | None = None
) -> TokenWindows:
    """Concatenate the texts, conversations or token ids of `data`, and return the first `count` complete windows."""
    require_integers(1, window=window, windows=count)
    source = resolve_source(data, CORPUS_SAMPLE_FILE)
    columns = {} if is_bundled_sample(source) else dict(columns or {})
    tokens, template = _load_corpus_tokens(model, source, columns, None if count is None else (count + 1) * window)
    if len(tokens) < window:
        raise InputError(f"{format_source(source)} has {len(tokens)} tokens, fewer than one window of {window}")
    starts = range(0, len(tokens) - window + 1, window)[:count]
    windows = [tokens[start : start + window] for start in starts]
    for window_tokens in windows:
        model.limits.check(window_tokens)
    return TokenWindows(windows, describe_data(source), template)


def _get_compatible_tasks(model: Model) -> dict[str, type[Task]]:
    if model.is_causal:
        return {name: task for name, task in TASKS.items() if task.decoding is not None}
    default_name = model.checkpoint.architecture.default_benchmark
    if TASKS[default_name].benchmark.is_mlperf:
        return {default_name: TASKS[default_name]}
    return dict.fromkeys([default_name, CustomTask.benchmark.name], TASKS[default_name])


def _load_corpus_tokens(
    model: Model, source: DataSource, columns: Mapping[str, str], min_token_count: int | None
) -> tuple[list[int], str]:
    """Return at least `min_token_count` tokens from the start of `source`, or all of them, and their template."""
    tokenizer = model.checkpoint.tokenizer
    text_source = source
    if not list_text_files(source):
        first_record, records = _peek_records(source, columns)
        if has_prompt_columns(first_record, columns):
            rows = map(CustomTask.create_calibration_mapper(source, columns).create_row, records)
            return _concatenate_prompt_rows(rows, tokenizer, min_token_count, format_source(source))
        if isinstance(source, Iterator):
            text_source = (record.values for record in records)  # the first record was consumed
    max_characters = None if min_token_count is None else MAX_CHARACTERS_PER_TOKEN * min_token_count
    return encode_prompt(tokenizer, read_corpus(text_source, columns, max_characters)), NO_TEMPLATE


def _concatenate_prompt_rows(
    rows: Iterable[Row], tokenizer: Any, min_token_count: int | None, source_name: str
) -> tuple[list[int], str]:
    tokens: list[int] = []
    read_rows = []
    for row in rows:
        read_rows.append(row)
        tokens += encode_prompt_row(row, tokenizer)
        if min_token_count is not None and len(tokens) >= min_token_count:
            break
        if len(tokens) > MAX_CORPUS_TOKENS:
            raise InputError(f"{source_name} exceeds the limit of {MAX_CORPUS_TOKENS:,} tokens; request fewer windows")
    return tokens, get_template_name(read_rows)


def _split_corpus(model: Model, source: DataSource, count: int, max_length: int) -> list[Sample]:
    text = read_corpus(source, max_characters=MAX_CHARACTERS_PER_TOKEN * count * max_length)
    tokens = encode_prompt(model.checkpoint.tokenizer, text) if text.strip() else []
    return [Sample(tokens[start : start + max_length]) for start in range(0, len(tokens), max_length)]


def _load_row_samples(
    model: Model,
    source: DataSource,
    *,
    benchmark: str | None,
    columns: Mapping[str, str] | None,
    ids: Sequence[str] | None,
    row_limit: int,
) -> tuple[list[Sample], str]:
    """Return the samples of the rows that `ids` selects, or else of the first rows, and their template."""
    columns = {} if is_bundled_sample(source) else dict(columns or {})
    first_record, records = _peek_records(source, columns)
    task_class = _select_template(model, source, first_record, benchmark=benchmark, columns=columns)
    tokenizer = model.checkpoint.tokenizer

    def select_rows(rows: Iterable[Row]) -> list[Row]:
        return select_rows_by_id(rows, ids, format_source(source)) if ids else list(itertools.islice(rows, row_limit))

    if task_class is None:
        text_rows = select_rows(map(_create_plain_text_mapper(source, columns).create_row, records))
        return [Sample(encode_prompt(tokenizer, row["text"])) for row in text_rows if row["text"]], NO_TEMPLATE

    rows = map(task_class.create_calibration_mapper(source, columns).create_row, records)
    if task_class is CustomTask:  # unlike evaluation, calibration reads the final assistant message too
        prompt_rows = select_rows(rows)
        token_lists = [encode_prompt_row(row, tokenizer) for row in prompt_rows]
        return [Sample(tokens) for tokens in token_lists if tokens], get_template_name(prompt_rows)
    config = model.checkpoint.config
    if ids:
        samples = task_class.select_samples(rows, ids, tokenizer, format_source(source), config)
    else:
        samples = task_class(select_rows(rows), tokenizer, config=config).samples
    return samples, task_class.benchmark.name if task_class.benchmark.is_mlperf else NO_TEMPLATE


def _peek_records(source: DataSource, columns: Mapping[str, str]) -> tuple[Record, Iterator[Record]]:
    """Return the first record and an iterator over all records. `source` may be readable only once."""
    fields = [field for task_class in TASKS.values() for field in task_class.fields.values()]
    known_columns = {column for field in fields for column in field.column_names}
    known_columns.update(map(normalize_column_name, columns.values()))
    records = iter_records(source, known_columns)
    first_record = next(records)
    return first_record, itertools.chain([first_record], records)


def _select_template(
    model: Model, source: DataSource, record: Record, *, benchmark: str | None, columns: Mapping[str, str]
) -> type[Task] | None:
    """Return the task whose template applies to a source that starts with `record`, or None for plain text."""
    default_task = select_task(model, benchmark)
    if not model.is_causal:
        return default_task
    if is_bundled_sample(source):
        return None if default_task is CustomTask else default_task
    if PLAIN_TEXT_COLUMN in record.values or "text" in columns:
        return None
    if benchmark is not None and default_task is not CustomTask:
        return default_task
    if benchmark is not None or has_prompt_columns(record, columns):
        return CustomTask
    for task_class in (default_task, *_get_compatible_tasks(model).values()):
        if task_class.benchmark.is_mlperf and columns.keys() <= task_class.fields.keys():
            mapper = task_class.create_calibration_mapper(source, columns)
            if _has_task_columns(record, mapper):
                return task_class
    return None


def _has_task_columns(record: Record, mapper: ColumnMapper) -> bool:
    """Return whether `record` has the task's primary input, another of its fields, and no input that it would drop."""
    found_columns = mapper.find_columns(record)
    found_columns.pop("id", None)
    primary_column = found_columns.pop(mapper.primary_field, None)
    if primary_column is None or not found_columns:
        return False
    is_plain_text = primary_column == "text" and mapper.primary_field not in mapper.overrides
    return not is_plain_text and mapper.find_unused_input(record) is None


def _create_plain_text_mapper(source: DataSource, columns: Mapping[str, str]) -> ColumnMapper:
    """`run` passes one `columns` for both of its datasets, so `input` also names the text and `output` is ignored."""
    text_columns = {"text" if name == "input" else name: column for name, column in columns.items() if name != "output"}
    return ColumnMapper(
        PLAIN_TEXT_FIELDS, text_columns, on_unused_input="ignore" if is_bundled_sample(source) else "warn"
    )
