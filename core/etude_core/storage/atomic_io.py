"""Crash-safe file writes, and the version check of every stored format."""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from etude_core.errors import DamagedFileError, EtudeError


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, private: bool = False) -> None:
    """Replace `path` so that a reader sees the old content or the new, even after a crash.

    With `private`, only the owner can read the file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        if private:
            temporary_path.touch(0o600)
        temporary_path.write_bytes(content)
        fsync_path(temporary_path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if error.errno and not error.filename:  # a full disk's error names no file
            error.filename = str(path)
        raise
    temporary_path.replace(path)
    fsync_path(path.parent)


# Runs a write operation, and may retry it until the disk has free space.
WriteRetryPolicy = Callable[[Callable[[], Any]], Any]


def write_without_retry(write: Callable[[], Any]) -> Any:
    """The default `WriteRetryPolicy`: run `write` once."""
    return write()


class RetryingFileWriter(io.RawIOBase):
    """A new file whose writes go through `retry_policy` and resume at the offset where they failed."""

    def __init__(self, path: Path, retry_policy: WriteRetryPolicy) -> None:
        self._retry_policy = retry_policy
        self._file: io.FileIO = retry_policy(lambda: io.FileIO(path, "w"))

    def writable(self) -> bool:
        """Return True."""
        return True

    def write(self, content: Any) -> int:
        """Write all of `content` and return its length in bytes."""
        remaining = memoryview(content)
        while remaining:
            remaining = remaining[self._retry_policy(functools.partial(self._file.write, remaining)) :]
        return len(content)

    def close(self) -> None:
        """Close the file without flushing it to disk."""
        self._file.close()
        super().close()


def check_format_version(path: Path, actual_version: int, expected_version: int) -> None:
    """Raise `EtudeError`, naming `path` and both versions, if they differ."""
    if actual_version != expected_version:
        raise EtudeError(
            f"{path} has format {actual_version} and this Etude reads format {expected_version}; upgrade Etude."
        )


class _FormatHeader(msgspec.Struct):
    format: int


def write_json(path: Path, value: msgspec.Struct, version: int, private: bool = False) -> None:
    """Write `value` atomically as indented JSON, with `version` under the key `format`."""
    fields = {"format": version, **msgspec.to_builtins(value)}
    write_atomically(path, msgspec.json.format(msgspec.json.encode(fields)) + b"\n", private)


def read_json[T](path: Path, value_type: type[T], version: int, remedy: str = "restore it from a backup") -> T:
    """Read a file that `write_json` wrote. Raise `EtudeError` if its format is not `version`.

    Raise `DamagedFileError`, whose message ends with `remedy`, if it is missing or invalid.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_format_version(path, msgspec.json.decode(text, type=_FormatHeader).format, version)
        return msgspec.json.decode(text, type=value_type)
    except FileNotFoundError as error:
        raise DamagedFileError(f"{path} is missing; {remedy}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, IsADirectoryError) as error:
        raise DamagedFileError(f"{path} cannot be read ({error}); {remedy}.") from error
