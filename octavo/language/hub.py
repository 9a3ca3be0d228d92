"""The files of a model, in a local directory or in one commit of a Hugging Face Hub repository."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from octavo.errors import InputError
from octavo.utils.logging import ProgressBar
from octavo.utils.output_directory import require_complete
from octavo.utils.text_io import PathLike, read_json

REPOSITORY_ID = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
CONFIG_PATTERNS = (
    "config.json",
    "config.*.json",
    "bert_config.json",
    "generation_config.json",
    "adapter_config.json",
    "modules.json",
)
LOGIN_ADVICE = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class ModelFiles:
    """A resolved model source. `directory` always holds its config files; `fetch` adds others."""

    name: str  # the path or repository id, as the user gave it
    directory: Path
    commit: str | None  # None for a local directory

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the files that match `patterns` into `directory`. A local directory needs no download."""
        if self.commit is not None:
            # The config patterns keep the client from logging a warning when no other file matches.
            _download_snapshot(self.name, self.commit, [*CONFIG_PATTERNS, *patterns])

    def get_path(self, file_name: str) -> Path:
        """Return the path of `file_name`, which a config may supply, and reject one outside `directory`."""
        relative_path = Path(file_name)
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise InputError(f"{self.name} names the file {file_name!r}, which is outside its directory")
        return self.directory / relative_path

    def read_json_object(self, file_name: str) -> dict[str, Any]:
        path = self.get_path(file_name)
        content = read_json(path)
        if not isinstance(content, dict):
            raise InputError(f"{path} must contain a JSON object, got {type(content).__name__}")
        return content

    def read_optional_json_object(self, file_name: str) -> dict[str, Any]:
        """Like `read_json_object`, but a missing file is an empty object."""
        return self.read_json_object(file_name) if (self.directory / file_name).exists() else {}


def resolve_model_files(source: PathLike, revision: str | None = None) -> ModelFiles:
    """Resolve a directory or a repository id. `revision` (a branch, tag or commit) is resolved once, here."""
    name = str(source)
    path = Path(name)
    if name and path.is_dir():
        if revision is not None:
            raise InputError(f"revision ({revision!r}) applies only to a hub repository, but {name} is a directory")
        require_complete(path)
        return ModelFiles(name, path, commit=None)
    if path.is_file():
        raise InputError(f"{name} is a file; pass the model directory that contains config.json")
    if not REPOSITORY_ID.fullmatch(name):
        raise InputError(f"the model directory {name!r} does not exist")
    directory = _download_snapshot(name, revision, CONFIG_PATTERNS)
    return ModelFiles(name, directory, commit=directory.name)


def find_cached_commit(repository_id: str) -> str | None:
    """Return the commit of the repository's main branch in the local hub cache, without network access."""
    config_path = try_to_load_from_cache(repository_id, "config.json")
    return Path(config_path).parent.name if isinstance(config_path, str) else None


def _download_snapshot(repository_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        directory = snapshot_download(
            repository_id, revision=revision, allow_patterns=list(patterns), tqdm_class=ProgressBar
        )
    except GatedRepoError as error:
        raise InputError(
            f"{repository_id} is a gated repository: request access on its hub page, then {LOGIN_ADVICE}"
        ) from error
    except RepositoryNotFoundError as error:
        raise InputError(
            f"{repository_id} is neither a local directory nor a public hub repository; "
            f"if the repository is private, {LOGIN_ADVICE}"
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"the hub repository {repository_id} has no revision {revision!r}") from error
    except Exception as error:  # the hub client, the HTTP client and the file system share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{repository_id} is not a local directory and cannot be downloaded from the hub: {reason}"
        ) from error
    return Path(directory)
