"""Recognizes the pointer files that a clone without Git LFS has in place of its tables and videos."""

from pathlib import Path

from etude_core.errors import EtudeError

_POINTER_PREFIX = b"version https://git-lfs"


def reject_lfs_pointer(path: Path) -> None:
    """Raise `EtudeError` if the file `path` is a Git LFS pointer."""
    with path.open("rb") as file:
        if file.read(len(_POINTER_PREFIX)) == _POINTER_PREFIX:
            raise EtudeError(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` in the dataset.")
