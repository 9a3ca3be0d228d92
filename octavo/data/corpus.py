"""Plain text, with no prompt template: for perplexity, recovery and calibration."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from octavo.data.columns import ID_FIELD, ColumnMapper, Field
from octavo.data.records import format_source
from octavo.data.sources import DataSource, is_bundled_sample, list_text_files
from octavo.errors import InputError
from octavo.utils.text_io import read_text_prefix

MAX_CORPUS_CHARACTERS = 50 * 10**6
DOCUMENT_SEPARATOR = "\n\n"
PLAIN_TEXT_FIELDS = {"text": Field(("text", "input", "article", "context", "document")), "id": ID_FIELD}


def read_corpus(source: DataSource, columns: Mapping[str, str] | None = None, max_characters: int | None = None) -> str:
    """Return the first `max_characters` of the text files, or of the rows' texts, joined by blank lines."""
    character_limit = MAX_CORPUS_CHARACTERS + 1
    if max_characters is not None:
        character_limit = min(character_limit, max_characters)

    documents = []
    character_count = 0
    for document in _iter_documents(source, columns, character_limit):
        if character_count > 0:
            documents.append(DOCUMENT_SEPARATOR)
            character_count += len(DOCUMENT_SEPARATOR)
        documents.append(document)
        character_count += len(document)
        if character_count >= character_limit:
            break
    if min(character_count, character_limit) > MAX_CORPUS_CHARACTERS:
        raise InputError(
            f"{format_source(source)} exceeds the limit of {MAX_CORPUS_CHARACTERS:,} characters; request fewer windows"
        )
    return "".join(documents)[:character_limit]


def _iter_documents(source: DataSource, columns: Mapping[str, str] | None, character_limit: int) -> Iterable[str]:
    text_files = list_text_files(source)
    if text_files:
        return (_read_text_file(path, character_limit) for path in text_files)
    mapper = ColumnMapper(PLAIN_TEXT_FIELDS, columns, on_unused_input="ignore" if is_bundled_sample(source) else "warn")
    return (row["text"] for row in mapper.iter_rows(source))


def _read_text_file(path: Path, character_limit: int) -> str:
    """Read the text as stored, except for whitespace at the end of the file, which depends on the editor."""
    text = read_text_prefix(path, character_limit)
    return text.rstrip() if len(text) < character_limit else text
