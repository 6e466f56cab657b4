"""Stages an export in a hidden directory, so that its destination never holds a partial dataset."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import fsync_path


def _list_staging_directories(destination: Path) -> list[Path]:
    """Return the staging directories of `destination`, beside it and in it."""
    pattern = re.compile(rf"\.{re.escape(destination.name)}\.\w{{8}}\.partial")
    return [
        path
        for parent in (destination.parent, destination)
        for path in parent.glob(".*.partial")
        if pattern.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]


def require_empty_destination(destination: Path) -> None:
    """Raise `EtudeError` unless `destination` is absent, or a directory with nothing but staging directories."""
    if destination.exists() and (
        not destination.is_dir() or set(destination.iterdir()) - set(_list_staging_directories(destination))
    ):
        raise EtudeError(f"{destination} exists already; give another name.")


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. Raise `BlockingIOError` if another export holds it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def stage_export(destination: Path) -> Iterator[Path]:
    """Yield the path to write a dataset at, and move it to `destination` if the block succeeds.

    A killed export's staging directory is removed first. An existing `destination` keeps its inode, since it may be
    a shell's working directory or a mount point; `meta/` enters it last.
    """
    for stale_directory in _list_staging_directories(destination):
        with contextlib.suppress(OSError), _lock_directory(stale_directory):
            shutil.rmtree(stale_directory)
    parent = destination if destination.is_dir() else destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{destination.name}.", suffix=".partial", dir=parent))
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # some network file systems cannot lock a directory
                stack.enter_context(_lock_directory(staging))
            yield (dataset_root := staging / "dataset")
            require_empty_destination(destination)
            if parent == destination:
                for path in sorted(dataset_root.iterdir(), key=lambda path: path.name == "meta"):
                    path.rename(destination / path.name)
            else:
                dataset_root.rename(destination)
            fsync_path(parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
