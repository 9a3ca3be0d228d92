"""The `--out` directory of every command: resumable, locked, and committed by its manifest.

A command writes its results to a staging directory inside `--out`. On success they are renamed into `--out`, the
manifest last. On any failure they stay, with the record of finished stages, and the same command resumes them.
"""

import errno
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from octavo.errors import InputError
from octavo.utils.hashing import hash_value
from octavo.utils.output_file import write_json
from octavo.utils.text_io import PathLike, read_json
from octavo.version import __version__

logger = logging.getLogger(__name__)

WORK_DIRECTORY = "octavo_incomplete"  # exists only until the commit
FILE_LIST = "octavo_files.json"  # the files that a finished command wrote, which `--overwrite` may replace
FILESYSTEM_ENTRIES = ("lost+found", ".DS_Store")  # present in directories that users consider empty
_STATE_FILE = "state.json"
_LOCK_FILE = "lock"
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

StageResult = TypeVar("StageResult")


class OutputDirectory:
    """An output directory that a command is writing. It can be pickled, for the other ranks of a job.

    Attributes:
        path: The `--out` directory. Commands do not write to it directly.
        staging_directory: Holds the results until the commit.
        scratch_directory: Holds files that only resuming needs. The commit deletes it.
        progress: The JSON values from `save_progress`, including those of earlier attempts.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_directory = path / WORK_DIRECTORY
        self.staging_directory = self.work_directory / "staging"
        self.scratch_directory = self.work_directory / "scratch"
        self._state_path = self.work_directory / _STATE_FILE
        self.progress: dict[str, Any] = {}
        self._job_hashes: dict[str, str] = {}
        self._replaceable_files: list[str] = []

    def save_progress(self, **values: Any) -> None:
        """Record `values` for a later attempt. Call it after the files that they refer to are written."""
        self._write_state(self.progress | values)
        self.progress |= values

    def run_stage(self, name: str, function: Callable[[], StageResult]) -> StageResult:
        """Call `function`, or return its JSON-serializable result from an earlier attempt."""
        if name in self.progress:
            logger.info("resuming: the stage %r is already finished", name)
        else:
            self.save_progress(**{name: function()})
        return self.progress[name]

    def discard_progress(self) -> None:
        """Forget the finished stages, because their results proved to be wrong."""
        self.progress = {}
        self._write_state(self.progress)

    def list_staged_files(self) -> list[str]:
        """List the results' relative paths. Hidden files are temporary files of writers that were killed."""
        paths = [path for path in self.staging_directory.rglob("*") if path.is_file() and not path.name.startswith(".")]
        return sorted(path.relative_to(self.staging_directory).as_posix() for path in paths)

    def require_free_space(self, total_bytes: float) -> None:
        """Raise `OSError` unless the file system can hold `total_bytes` of results, counting those already staged."""
        staged_bytes = sum(path.stat().st_size for path in self.staging_directory.rglob("*") if path.is_file())
        required_bytes = total_bytes - staged_bytes
        free_bytes = shutil.disk_usage(self.path).free
        if required_bytes > free_bytes:
            reason = f"the output needs {required_bytes / 1e6:,.1f} MB more, and {free_bytes / 1e6:,.1f} MB is free"
            raise OSError(errno.ENOSPC, reason, str(self.path))

    def _write_state(self, progress: Mapping[str, Any], committing_files: Collection[str] = ()) -> None:
        state = {
            "job": self._job_hashes,
            "progress": progress,
            "replaceable_files": self._replaceable_files,
            "committing_files": list(committing_files),
        }
        write_json(self._state_path, state)

    def _start(self, job: Mapping[str, object], overwrite: bool) -> None:
        """Load the state of an earlier attempt at `job`, or start with an empty staging directory."""
        job_hashes = {name: hash_value(value) for name, value in job.items()}
        if self._state_path.exists():
            self._restore_state()
        else:
            validate_output_directory(self.path, overwrite=overwrite)
        if (self.path / FILE_LIST).exists():
            self._replaceable_files = read_json(self.path / FILE_LIST)["files"]

        names = job_hashes | self._job_hashes
        differences = [name for name in names if self._job_hashes.get(name) != job_hashes.get(name)]
        if differences and _has_finished_work(self.path) and not overwrite:
            raise InputError(
                f"{self.path} holds an unfinished job with a different {' and '.join(differences)}; "
                "repeat that command to resume it, or pass --overwrite to discard it"
            )
        if differences:
            validate_output_directory(self.path, overwrite=overwrite, allow_unfinished=False)
        self._write_state(self.progress)  # clears `committing_files`, which `_restore_state` has moved back
        if differences or not _has_finished_work(self.path):
            # In this order, an interruption cannot leave another job's files recorded under `job`.
            self.discard_progress()
            self._delete_staged_and_scratch_files()
        self._job_hashes = job_hashes
        self._write_state(self.progress)
        self.staging_directory.mkdir(exist_ok=True)
        self.scratch_directory.mkdir(exist_ok=True)

    def _restore_state(self) -> None:
        """Read the saved state, and move the files of an interrupted commit back to the staging directory."""
        state = read_json(self._state_path)
        self._job_hashes = state["job"]
        self.progress = state["progress"]
        self._replaceable_files = state["replaceable_files"]
        if not state["committing_files"]:
            return
        (self.path / FILE_LIST).unlink(missing_ok=True)
        for name in reversed(state["committing_files"]):
            if not (self.staging_directory / name).exists():
                (self.path / name).replace(self.staging_directory / name)

    def _require_no_collision(self, paths: Collection[Path]) -> None:
        for path in paths:
            if path.exists() and path.relative_to(self.path).as_posix() not in self._replaceable_files:
                raise InputError(f"{path} would be replaced, and Octavo did not write it; move it, or change --out")

    def _commit(self, manifest: str | None) -> None:
        """Replace an earlier command's files with the staged ones. `_restore_state` undoes an interrupted commit."""
        files = self.list_staged_files()
        files.sort(key=lambda name: name == manifest)
        self._require_no_collision([self.path / name for name in files])
        self._write_state(self.progress, committing_files=files)
        write_json(self.scratch_directory / FILE_LIST, {"files": files})

        (self.path / FILE_LIST).unlink(missing_ok=True)
        _delete_files(self.path, reversed(self._replaceable_files))
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging_directory / name).replace(self.path / name)
        (self.scratch_directory / FILE_LIST).replace(self.path / FILE_LIST)

    def _delete_staged_and_scratch_files(self) -> None:
        shutil.rmtree(self.staging_directory, ignore_errors=True)
        shutil.rmtree(self.scratch_directory, ignore_errors=True)

    def _delete_work_files(self) -> None:
        """Empty the work directory. The lock file goes last, because another process can start once it is gone."""
        self._state_path.unlink(missing_ok=True)
        self._delete_staged_and_scratch_files()
        (self.work_directory / _LOCK_FILE).unlink(missing_ok=True)


@contextmanager
def open_output_directory(
    path: PathLike,
    *,
    job: Mapping[str, object],
    overwrite: bool,
    manifest: str | None = None,
    output_patterns: Collection[str] = (),
) -> Iterator[OutputDirectory]:
    """Lock the directory `path`, and commit its staged results if the block succeeds.

    Args:
        path: Created if it does not exist. It is never replaced, and nothing is written outside it.
        job: Everything that determines the results, by a name that users know. Only an equal job resumes.
        overwrite: Accept a non-empty directory. The commit then replaces an earlier command's files, and no others.
        manifest: The staged file by which readers recognize a complete result. It is renamed last.
        output_patterns: Glob patterns of the results, to detect a collision with a user's file before any compute.
    """
    output = OutputDirectory(Path(path))
    created_directories = [directory for directory in (output.path, *output.path.parents) if not directory.exists()]
    try:
        output.work_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error

    with _lock(output, created_directories):
        try:
            output._start({**job, "Octavo version": __version__}, overwrite)
            matches = [match for pattern in output_patterns for match in output.path.glob(pattern)]
            output._require_no_collision([match for match in matches if match.name != FILE_LIST])
            yield output
            output._commit(manifest)
            output._delete_work_files()
        except BaseException as error:
            if _has_finished_work(output.path):
                logger.warning("finished stages are kept in %s; repeat the command to resume", output.work_directory)
            else:
                output._delete_work_files()
            if isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS and error.filename is None:
                error.filename = str(path)
            raise


def validate_output_directory(path: PathLike, *, overwrite: bool, allow_unfinished: bool = True) -> None:
    """Check, before a model is loaded, that `path` is new, is empty or may be overwritten.

    With `allow_unfinished`, it may also hold an unfinished job, which `open_output_directory` resumes or rejects.
    """
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} already exists and is not a directory")
    is_unfinished = (path / WORK_DIRECTORY / _STATE_FILE).exists()
    if overwrite or not path.exists() or (allow_unfinished and is_unfinished):
        return
    if _has_finished_work(path):
        raise InputError(
            f"{path} holds another unfinished job; repeat that command to resume it, or pass --overwrite to discard it"
        )
    if any(entry.name not in (WORK_DIRECTORY, *FILESYSTEM_ENTRIES) for entry in path.iterdir()):
        raise InputError(
            f"{path} already exists and is not empty; choose another --out, or pass --overwrite, "
            "which replaces only the files that Octavo wrote there"
        )


def require_complete(directory: Path) -> None:
    """Reject, in a reader, a directory that a command has not committed."""
    if (directory / WORK_DIRECTORY).exists() and not (directory / FILE_LIST).exists():
        raise InputError(f"{directory} is incomplete: repeat the command that writes it, to resume")


@contextmanager
def _lock(output: OutputDirectory, created_directories: Iterable[Path]) -> Iterator[None]:
    """Hold the lock of `output`. Afterwards, remove its work directory and `created_directories` if they are empty."""
    lock = FileLock(output.work_directory / _LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another Octavo process is writing to {output.path}") from None
    try:
        yield
    finally:
        lock.release()  # first, because NFS keeps a deleted file in its directory until the file is closed
        _remove_empty_directories([output.work_directory, *created_directories])


def _has_finished_work(directory: Path) -> bool:
    """Whether a stage, a nested output directory or a commit has saved state."""
    states = [read_json(path) for path in directory.glob(f"{WORK_DIRECTORY}/**/{_STATE_FILE}")]
    return any(state["progress"] or state["committing_files"] for state in states)


def _delete_files(directory: Path, names: Iterable[str]) -> None:
    """Delete the files with the relative paths `names`, and the subdirectories that this leaves empty."""
    for name in names:
        path = directory / name
        # The list comes from a file, which may have been edited or downloaded.
        if path.parent.resolve().is_relative_to(directory.resolve()):
            path.unlink(missing_ok=True)
            _remove_empty_directories([directory / parent for parent in Path(name).parents[:-1]])


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    """Remove `directories` in order, up to the first that is not empty."""
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
