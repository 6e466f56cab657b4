"""Safetensors files with typed metadata: models, checkpoints and cached features."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from etude_core.errors import DamagedFileError
from etude_core.storage.atomic_io import check_format_version, write_atomically

FORMAT_VERSION = 2  # version 2 adds tensors to policies; files of version 1 still open


def _compute_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    """Return the CRC-32 of the C-contiguous `tensors`, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def save_tensors(path: Path, tensors: Mapping[str, np.ndarray], typed_metadata: msgspec.Struct) -> None:
    """Write `tensors` atomically, with their checksum, and `typed_metadata` as JSON under the metadata key `about`."""
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    metadata = {
        "format": str(FORMAT_VERSION),
        "about": msgspec.json.encode(typed_metadata).decode(),
        "crc32": _compute_checksum(arrays),
    }
    write_atomically(path, save(arrays, metadata))


@contextmanager
def _open_tensor_file(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the open file and its metadata. A decoding error in the block becomes a `DamagedFileError`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format"])) not in range(1, FORMAT_VERSION + 1):
                check_format_version(path, version, FORMAT_VERSION)
            yield file, metadata
    except (SafetensorError, KeyError, ValueError, msgspec.DecodeError) as error:
        remedy = "run `etude train` to rebuild it" if path.parent.name == "models" else "restore it, or delete it"
        raise DamagedFileError(f"{path} is damaged or not Etude's ({error}); {remedy}.") from error


def load_metadata[T](path: Path, metadata_type: type[T]) -> T:
    """Return a file's typed metadata, without reading its tensors or verifying their checksum."""
    with _open_tensor_file(path) as (_, metadata):
        return msgspec.json.decode(metadata["about"], type=metadata_type)


def load_tensors[T](path: Path, metadata_type: type[T]) -> tuple[dict[str, np.ndarray], T]:
    """Return a file's tensors and typed metadata.

    Raise `DamagedFileError` if it is corrupt, and `EtudeError` if it is of a later format.
    """
    with _open_tensor_file(path) as (file, metadata):
        tensors = file.get_tensors()
        if "crc32" in metadata and metadata["crc32"] != _compute_checksum(tensors):  # earlier files have none
            raise ValueError("its tensors do not match their checksum")
        return tensors, msgspec.json.decode(metadata["about"], type=metadata_type)


def find_tensor_damage(path: Path) -> str | None:
    """Read all of `path`. Return a message if it is missing or corrupt, or else None."""
    try:
        load_tensors(path, msgspec.Struct)
    except FileNotFoundError:
        return f"{path} is missing."
    except DamagedFileError as error:
        return str(error)
    return None
