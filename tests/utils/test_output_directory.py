"""The output directory keeps finished work, resumes it, and never touches a user's files."""

import errno
import itertools
import os
import stat
from pathlib import Path

import pytest
from filelock import FileLock

from octavo import InputError
from octavo.utils.output_directory import (
    FILE_LIST,
    WORK_DIRECTORY,
    open_output_directory,
    require_complete,
    validate_output_directory,
)

RESULTS = {"logs/first.txt": "first", "second.txt": "second", "manifest.json": "{}"}


def write_results(path, *, results=RESULTS, job="job", overwrite=False, after_stage=lambda name: None):
    """Write each result as one stage, and return the names of the stages that ran."""
    executed = []
    with open_output_directory(path, job={"recipe": job}, overwrite=overwrite, manifest="manifest.json") as output:
        for name, text in results.items():

            def write_file(name=name, text=text):
                (output.staging_directory / name).parent.mkdir(exist_ok=True)
                (output.staging_directory / name).write_text(text)
                executed.append(name)

            output.run_stage(name, write_file)
            after_stage(name)
    return executed


def read_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != FILE_LIST]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def raise_after(stage, error):
    def after_stage(name):
        if name == stage:
            raise error

    return after_stage


def test_existing_directory_keeps_its_inode_and_mode(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    inode = tmp_path.stat().st_ino
    monkeypatch.chdir(tmp_path)
    write_results(".")
    assert read_files(Path()) == RESULTS
    assert tmp_path.stat().st_ino == inode
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_parent_directory_is_never_written(tmp_path):
    """A read-only parent does not stop root, so the parent's modification time is the evidence."""
    (tmp_path / "out").mkdir()
    os.utime(tmp_path, ns=(0, 0))
    write_results(tmp_path / "out")
    assert tmp_path.stat().st_mtime_ns == 0


def test_file_added_during_the_run_is_kept(tmp_path):
    write_results(tmp_path, after_stage=lambda name: (tmp_path / "notes.txt").write_text("notes"))
    assert read_files(tmp_path) == RESULTS | {"notes.txt": "notes"}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), InputError("late"), OSError(errno.EIO, "read error")])
def test_failure_keeps_finished_stages_for_resuming(error, tmp_path):
    with pytest.raises(type(error)):
        write_results(tmp_path, after_stage=raise_after("second.txt", error))
    with pytest.raises(InputError, match="is incomplete"):
        require_complete(tmp_path)
    assert write_results(tmp_path) == ["manifest.json"]
    assert read_files(tmp_path) == RESULTS
    assert not (tmp_path / WORK_DIRECTORY).exists()


def test_nested_output_directory_is_resumed(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_output_directory(tmp_path, job={}, overwrite=False) as output:
        write_results(output.staging_directory / "inner", after_stage=raise_after("second.txt", KeyboardInterrupt()))
    with open_output_directory(tmp_path, job={}, overwrite=False) as output:
        assert write_results(output.staging_directory / "inner") == ["manifest.json"]
    assert read_files(tmp_path / "inner") == RESULTS


def test_failure_before_any_stage_leaves_nothing(tmp_path):
    with pytest.raises(InputError), open_output_directory(tmp_path / "new" / "out", job={}, overwrite=False):
        raise InputError("invalid row")
    assert not list(tmp_path.iterdir())


def test_full_disk_error_names_the_directory(tmp_path):
    with pytest.raises(OSError, match=str(tmp_path)):
        write_results(tmp_path, after_stage=raise_after("second.txt", OSError(errno.ENOSPC, "No space left")))


def test_read_error_is_not_attributed_to_the_directory(tmp_path):
    with pytest.raises(OSError) as error:
        write_results(tmp_path, after_stage=raise_after("second.txt", OSError(errno.EIO, "read error")))
    assert error.value.filename is None


def test_commit_succeeds_if_the_deleted_lock_file_stays_until_it_is_closed(tmp_path, monkeypatch):
    """NFS renames a deleted file that is still open, so its directory cannot be removed."""
    renamed_lock = tmp_path / WORK_DIRECTORY / ".nfs0001"
    unlink = os.unlink
    release = FileLock.release

    def unlink_or_rename(path, **options):
        unlink(path, **options)
        if Path(path).name == "lock":
            renamed_lock.touch()

    def release_and_delete(lock, **options):
        release(lock, **options)
        renamed_lock.unlink(missing_ok=True)

    monkeypatch.setattr(os, "unlink", unlink_or_rename)
    monkeypatch.setattr(FileLock, "release", release_and_delete)
    write_results(tmp_path)
    assert read_files(tmp_path) == RESULTS
    assert not (tmp_path / WORK_DIRECTORY).exists()


def test_command_that_cannot_resume_rejects_finished_stages(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, after_stage=raise_after("second.txt", KeyboardInterrupt()))
    with pytest.raises(InputError, match="another unfinished job"):
        validate_output_directory(tmp_path, overwrite=False, allow_unfinished=False)


def test_job_with_fewer_keys_does_not_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, after_stage=raise_after("second.txt", KeyboardInterrupt()))
    with open_output_directory(tmp_path, job={}, overwrite=True) as output:
        assert output.progress == {}
    assert read_files(tmp_path) == {}


def test_different_job_does_not_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, after_stage=raise_after("second.txt", KeyboardInterrupt()))
    with pytest.raises(InputError, match="unfinished job with a different recipe"):
        write_results(tmp_path, job="other")
    assert write_results(tmp_path, job="other", overwrite=True) == list(RESULTS)


def test_overwrite_replaces_only_files_that_octavo_wrote(tmp_path):
    write_results(tmp_path)
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(InputError, match="--overwrite"):
        write_results(tmp_path)
    write_results(tmp_path, results={"manifest.json": "new"}, overwrite=True)
    assert read_files(tmp_path) == {"manifest.json": "new", "notes.txt": "notes"}
    assert not (tmp_path / "logs").exists()
    with pytest.raises(InputError, match=r"notes\.txt would be replaced"):
        write_results(tmp_path, results={"notes.txt": "result"}, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_collision_with_a_user_file_is_detected_before_compute(tmp_path):
    (tmp_path / "config.json").write_text("float model")
    with (
        pytest.raises(InputError, match=r"config\.json would be replaced"),
        open_output_directory(tmp_path, job={}, overwrite=True, output_patterns=["*.json"]),
    ):
        pytest.fail("the command started")


def test_failed_overwrite_keeps_the_earlier_results(tmp_path):
    write_results(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_results(
            tmp_path,
            results={"second.txt": "new"},
            overwrite=True,
            after_stage=raise_after("second.txt", KeyboardInterrupt()),
        )
    require_complete(tmp_path)
    assert RESULTS.items() <= read_files(tmp_path).items()


def test_edited_file_list_deletes_nothing_outside_the_directory(tmp_path):
    (tmp_path / "outside.txt").write_text("kept")
    write_results(tmp_path / "out")
    (tmp_path / "out" / FILE_LIST).write_text('{"files": ["../outside.txt"]}')
    write_results(tmp_path / "out", results={"third.txt": ""}, overwrite=True)
    assert (tmp_path / "outside.txt").exists()


def test_second_writer_is_rejected(tmp_path):
    def write_again(name):
        with pytest.raises(InputError, match="another Octavo process"):
            write_results(tmp_path)

    write_results(tmp_path, after_stage=write_again)
    assert read_files(tmp_path) == RESULTS


@pytest.mark.parametrize("has_earlier_results", [False, True])
def test_interruption_at_any_rename_is_resumed(has_earlier_results, tmp_path, monkeypatch):
    rename = Path.replace
    for failing_index in itertools.count():
        out = tmp_path / str(failing_index)
        if has_earlier_results:
            write_results(out, results={"second.txt": "old", "stale.txt": "old", "manifest.json": "old"})
        indices = itertools.count()

        def rename_or_interrupt(source, target, indices=indices, failing_index=failing_index):
            if next(indices) == failing_index:
                raise KeyboardInterrupt
            return rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", rename_or_interrupt)
            try:
                write_results(out, overwrite=has_earlier_results)
                break
            except KeyboardInterrupt:
                pass
        if read_files(out).get("manifest.json") == "{}":
            assert RESULTS.items() <= read_files(out).items()
        write_results(out, overwrite=has_earlier_results)
        assert read_files(out) == RESULTS
    assert failing_index > 2 * len(RESULTS)
