"""The rule for outputs: no existing file is overwritten, a killed run can be repeated, and results aren't data."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from athena.core.errors import AthenaError, format_list
from athena.core.files import write_atomically

_MARKER_NAME = ".athena-output"
_LOCK_NAME = ".athena-lock"
_STAGING_NAME = ".athena-staging"
_COMMITTED_NAME = ".athena-committed"


@dataclass
class OutputDirectory:
    """The destination of one run's files.

    Attributes:
        staging: The directory to write into. It exists only inside the `with` block.
        path: The directory that holds the files once the block has ended.
    """

    staging: Path
    path: Path


@contextmanager
def open_output_directory(path: str | os.PathLike[str], *, reserved: Sequence[str] = ()) -> Iterator[OutputDirectory]:
    """Collect a run's files, and publish them together when the block ends without an exception.

    They are moved into `path`, or into `path/run-2`, `path/run-3` and so on if any of their names exists there.

    Args:
        path: The output directory, which is created if necessary.
        reserved: Glob patterns of names that must not exist in `path`, for outputs that can't share a directory.

    Yields:
        The staging directory and the final path.

    Raises:
        AthenaError: On entry, if `path` can't be written, another process is writing to it, or a reserved name exists.
    """
    directory = Path(path).expanduser()
    output = OutputDirectory(directory / _STAGING_NAME, directory)
    mark_output_directory(directory)
    with _lock_directory(directory):
        with _report_write_errors(directory):
            _move_committed_entries(directory)  # of a run that was killed while it published
            shutil.rmtree(output.staging, ignore_errors=True)
            _require_no_reserved_names(directory, reserved)
            output.staging.mkdir()
        try:
            yield output
        except BaseException:
            shutil.rmtree(output.staging, ignore_errors=True)
            raise
        with _report_write_errors(directory):
            output.path = _publish_staging_directory(directory)


def mark_output_directory(path: Path) -> None:
    """Create the directory `path`, and mark it so that data loaders skip it unless it holds the user's own files.

    Raises:
        AthenaError: If it can't be created.
    """
    with _report_write_errors(path):
        for directory in [*reversed([parent for parent in path.parents if not parent.exists()]), path]:
            directory.mkdir(exist_ok=True)
            if not _list_visible_names(directory):
                (directory / _MARKER_NAME).touch()


def is_output_directory(path: Path) -> bool:
    """Return whether `path` is a directory that was created for results."""
    return (path / _MARKER_NAME).exists()


def require_new_file(path: Path) -> None:
    """Check, before the work that produces it, that a file can be created at `path`.

    Raises:
        AthenaError: If `path` exists, or its directory can't be written.
    """
    if os.path.lexists(path):
        raise AthenaError(f"{path} already exists. Choose another path, or delete it first.")
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise AthenaError(f"Can't write {path}: {ancestor} is not a writable directory.")


def write_new_file(path: Path, content: bytes) -> None:
    """Write `content` atomically to `path`.

    Raises:
        AthenaError: If `path` exists or can't be written.
    """
    require_new_file(path)
    if not path.parent.exists():
        mark_output_directory(path.parent)
    write_atomically(path, content)


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AthenaError(f"Can't write to the directory {directory}: {error.strerror}.") from error


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / _LOCK_NAME, timeout=0)
    with _report_write_errors(directory):
        try:
            lock.acquire()
        except Timeout as error:
            raise AthenaError(f"Another run is writing to {directory}. Wait, or choose another directory.") from error
    try:
        yield
    finally:
        lock.release()


def _list_visible_names(directory: Path) -> list[str]:
    return sorted(entry.name for entry in directory.iterdir() if not entry.name.startswith("."))


def _require_no_reserved_names(directory: Path, patterns: Sequence[str]) -> None:
    names = [name for name in _list_visible_names(directory) if any(map(Path(name).match, patterns))]
    if names:
        raise AthenaError(f"{directory} already holds {format_list(names, 3)}. Choose another directory.")


def _publish_staging_directory(directory: Path) -> Path:
    """Move the staged entries to their final directory, and return that."""
    staging = directory / _STAGING_NAME
    for entry in staging.iterdir():
        if entry.is_dir():
            (entry / _MARKER_NAME).touch()
    if any(os.path.lexists(directory / name) for name in _list_visible_names(staging)):
        (staging / _MARKER_NAME).touch()
        run_directories = (directory / f"run-{number}" for number in count(2))
        return staging.rename(next(path for path in run_directories if not os.path.lexists(path)))
    staging.rename(directory / _COMMITTED_NAME)
    _move_committed_entries(directory)
    return directory


def _move_committed_entries(directory: Path) -> None:
    """Move a complete result into `directory`. Hidden entries are locks and markers, and are dropped."""
    committed = directory / _COMMITTED_NAME
    if committed.exists():
        for name in _list_visible_names(committed):
            if not os.path.lexists(directory / name):
                (committed / name).rename(directory / name)
        shutil.rmtree(committed)
