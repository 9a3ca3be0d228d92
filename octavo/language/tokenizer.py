"""Loading, validation and saving of a checkpoint's tokenizer."""

import functools
import logging
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerBase

from octavo.errors import InputError
from octavo.language.hub import ModelFiles, resolve_model_files
from octavo.utils.text_io import read_text

logger = logging.getLogger(__name__)

WORDPIECE_FILE = "vocab.txt"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", WORDPIECE_FILE)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
)
CHAT_TEMPLATE_PATTERNS = ("chat_template.jinja", "additional_chat_templates/*.jinja")
MAX_VOCAB_PADDING = 8192  # embedding rows that a model may have beyond its tokenizer's tokens
MIN_CASED_TOKEN_FRACTION = 0.01  # an uncased vocabulary may still have a few added tokens with upper-case letters


class TokenizerLoader:
    """Loads and validates a checkpoint's tokenizer on first use.

    Args:
        override: the user's `tokenizer` argument, or None.
        get_model_files: returns the checkpoint's own files, or None if it has none.
    """

    def __init__(
        self, override: Any, get_model_files: Callable[[], ModelFiles | None], vocab_size: int, model_name: str
    ) -> None:
        self._override = override
        self._get_model_files = get_model_files
        self._vocab_size = vocab_size
        self._model_name = model_name

    @property
    def is_available(self) -> bool:
        return self._override is not None or (self._source is not None and bool(_list_vocabularies(self._source)))

    def load(self) -> Any:
        """Return the validated tokenizer, which is loaded only once."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._source is None:
            raise InputError(f"{self._model_name} has no tokenizer; pass one as `tokenizer`")
        tokenizer = _load_from_source(self._source)
        self._validate_size(tokenizer)
        # Only a local directory is compared, so that an override never causes another download.
        if self._override is not None and Path(self._model_name).is_dir():
            model_files = resolve_model_files(self._model_name)
            if model_files != self._source and _list_vocabularies(model_files):
                self._validate_ids(tokenizer, _load_from_source(model_files))
        return tokenizer

    def save(self, directory: Path) -> None:
        """Save the tokenizer with its chat templates, and copy the source's files that transformers does not write."""
        self._tokenizer.save_pretrained(directory)
        if isinstance(self._source, ModelFiles):
            for file_name in _list_tokenizer_files(self._source):
                if not (directory / file_name).exists():
                    shutil.copyfile(self._source.directory / file_name, directory / file_name)

    @functools.cached_property
    def _source(self) -> Any:
        if self._override is None:
            return self._get_model_files()
        if isinstance(self._override, str) and self._override == self._model_name:
            return self._get_model_files()  # keeps the model's revision
        return _resolve_source(self._override, revision=None)

    def _validate_size(self, tokenizer: Any) -> None:
        if tokenizer.vocab_size > self._vocab_size or len(tokenizer) < self._vocab_size - MAX_VOCAB_PADDING:
            reason = f"it has {len(tokenizer):,} tokens, and the model's vocab_size is {self._vocab_size:,}"
            raise InputError(self._format_mismatch(tokenizer, reason))

    def _validate_ids(self, tokenizer: Any, model_tokenizer: Any) -> None:
        """Require the model's ids for all tokens but the added ones, which an override may change."""
        token_ids = tokenizer.get_vocab()
        expected_ids = model_tokenizer.get_vocab()
        regular_tokens = expected_ids.keys() - model_tokenizer.get_added_vocab().keys()
        for token in sorted(regular_tokens, key=expected_ids.get):
            if token_ids.get(token) != expected_ids[token]:
                reason = f"its id for {token!r} is {token_ids.get(token)}, and the model's is {expected_ids[token]}"
                raise InputError(self._format_mismatch(tokenizer, reason))

    def _format_mismatch(self, tokenizer: Any, reason: str) -> str:
        tokenizer_name = tokenizer.name_or_path or type(tokenizer).__name__
        return f"the tokenizer {tokenizer_name} does not match the model {self._model_name}: {reason}"


def load_tokenizer(source: Any, revision: str | None = None) -> Any:
    """Load a tokenizer from a repository id, a directory or a vocabulary file. A tokenizer object is returned as is."""
    return _load_from_source(_resolve_source(source, revision))


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """Tokenize `text` with special tokens, adding no BOS if it starts with one, as a rendered chat template does."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    bos = [tokenizer.bos_token_id]
    is_duplicate_bos = tokens[:2] == bos + bos and tokenizer("")["input_ids"][:1] == bos
    return tokens[1:] if is_duplicate_bos else tokens


def _resolve_source(source: Any, revision: str | None) -> Any:
    """Return `ModelFiles`, the path of a WordPiece vocabulary, or a tokenizer."""
    if isinstance(source, PreTrainedTokenizerBase):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"tokenizer must be a repository id, a path or a transformers tokenizer, got {type(source).__name__}"
        )
    path = Path(source)
    if not path.is_file():
        return resolve_model_files(source, revision)
    if path.name in TOKENIZER_FILES and path.name != WORDPIECE_FILE:
        return resolve_model_files(path.parent)
    return path


def _load_from_source(source: Any) -> Any:
    """Load the tokenizer that a result of `_resolve_source` refers to."""
    if isinstance(source, Path):
        return _load_wordpiece_vocabulary(source)
    if not isinstance(source, ModelFiles):
        return source
    if not _list_vocabularies(source):
        raise InputError(
            f"{source.name} has no tokenizer files ({', '.join(VOCABULARY_FILES)}); pass a tokenizer with --tokenizer"
        )
    has_tokenizer_class = _has_setting(source, "config.json", "tokenizer_class")
    if _list_tokenizer_files(source) == [WORDPIECE_FILE] and not has_tokenizer_class:
        return _load_wordpiece_vocabulary(source.directory / WORDPIECE_FILE)
    tokenizer = _load_with_transformers(source)
    if getattr(tokenizer, "do_lower_case", False) and _is_cased(tokenizer.get_vocab()):
        # transformers lower-cases by default, which makes the cased tokens unreachable.
        if not _has_setting(source, "tokenizer_config.json", "do_lower_case"):
            return _load_with_transformers(source, do_lower_case=False)
        logger.warning("%s sets do_lower_case, although its vocabulary is cased", source.name)
    return tokenizer


def _load_with_transformers(files: ModelFiles, **options: Any) -> Any:
    has_tokenizer_class = _has_setting(files, "tokenizer_config.json", "tokenizer_class")
    has_model_type = _has_setting(files, "config.json", "model_type")
    if (files.directory / WORDPIECE_FILE).exists() and not has_tokenizer_class and not has_model_type:
        options["tokenizer_type"] = "bert"
    try:
        # The name, not the snapshot directory: transformers corrects some tokenizers by repository id.
        return AutoTokenizer.from_pretrained(
            files.name, revision=files.commit, local_files_only=True, trust_remote_code=False, **options
        )
    except Exception as error:  # the Rust tokenizers raise a bare Exception
        raise InputError(f"cannot load the tokenizer of {files.name}: {error}") from error


def _load_wordpiece_vocabulary(path: Path) -> Any:
    tokens = read_text(path).removesuffix("\n").split("\n")
    if "[UNK]" not in tokens:
        raise InputError(f"{path} is not a WordPiece vocabulary with one token per line: it has no [UNK] token")
    token_ids = {token: index for index, token in enumerate(tokens)}
    return BertTokenizer(token_ids, do_lower_case=not _is_cased(tokens))


def _is_cased(tokens: Collection[str]) -> bool:
    """Whether a vocabulary has upper-case tokens other than special ones such as `[CLS]`."""
    cased_tokens = [token for token in tokens if token != token.lower() and not token.startswith(("[", "<"))]
    return len(cased_tokens) > MIN_CASED_TOKEN_FRACTION * len(tokens)


def _list_tokenizer_files(files: ModelFiles) -> list[str]:
    files.fetch([*TOKENIZER_FILES, *CHAT_TEMPLATE_PATTERNS])
    return [file_name for file_name in TOKENIZER_FILES if (files.directory / file_name).is_file()]


def _list_vocabularies(files: ModelFiles) -> list[str]:
    return [file_name for file_name in _list_tokenizer_files(files) if file_name in VOCABULARY_FILES]


def _has_setting(files: ModelFiles, file_name: str, key: str) -> bool:
    return files.read_optional_json_object(file_name).get(key) is not None
