"""Measures and formats the sizes of files."""

import contextlib
from pathlib import Path


def measure_size_bytes(path: Path) -> int:
    """Return the size of the file `path`, or of the files under it. Links are not followed."""
    size_bytes = 0
    with contextlib.suppress(OSError):  # a running command may replace or remove files
        if path.is_dir(follow_symlinks=False):
            size_bytes = sum(map(measure_size_bytes, path.iterdir()))
        else:
            size_bytes = path.lstat().st_size
    return size_bytes


def format_size(size_bytes: int) -> str:
    """Return `size_bytes` in MB, or from 1 GB in GB."""
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
