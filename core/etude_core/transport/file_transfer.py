"""Chunked, checksummed transfer of files between a robot's workspace and its host's."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import fsync_path
from etude_core.transport.messages import FileChunk

FILE_CHUNK_BYTES = 2**17
_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_TRANSFERABLE_PATH = re.compile(
    rf"workspace\.json|episodes/([\d-]+-import/)?{_NAME_PATTERN}/(journal\.bin|summary\.json|{_NAME_PATTERN}\.mp4)"
    rf"|models/{_NAME_PATTERN}\.(json|safetensors)|runs/{_NAME_PATTERN}(\.json|/checkpoint\.safetensors|/versions/\d+\.safetensors)"
)


def _resolve_transferable_path(root: Path, path: str) -> Path:
    if not _TRANSFERABLE_PATH.fullmatch(path):
        raise EtudeError(f"{path!r} is not a file that Etude passes between hosts.")
    return root / path


def list_episode_data_files(root: Path, summary_path: str) -> list[str]:
    """Return the relative paths of the videos and the journal beside `summary_path`. Stray files are ignored."""
    directory = Path(summary_path).parent
    return list(_glob_transferable_paths(root, f"{directory}/*.mp4", f"{directory}/journal.bin"))


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_file_chunk(root: Path, path: str, offset: int) -> FileChunk:
    """Read up to `FILE_CHUNK_BYTES` of `root / path` from byte `offset`. The last chunk has the file's SHA-256."""
    file = _resolve_transferable_path(root, path)
    data = np.fromfile(file, np.uint8, FILE_CHUNK_BYTES, offset=offset)
    return FileChunk(path, offset, data, _compute_sha256(file) if len(data) < FILE_CHUNK_BYTES else None)


def write_file_chunk(root: Path, chunk: FileChunk) -> None:
    """Write `chunk` to a temporary file, which replaces the target once the last chunk's checksum matches.

    Writing the same chunk twice is harmless.
    """
    file = _resolve_transferable_path(root, chunk.path)
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = file.with_name(f".{file.name}.arriving")
    with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:
        stream.seek(chunk.offset)
        stream.write(chunk.data.tobytes())
        stream.truncate()
    if chunk.checksum is not None:
        if _compute_sha256(temporary_path) != chunk.checksum:
            temporary_path.unlink()
            raise EtudeError(f"{chunk.path} changed on its way.")
        fsync_path(temporary_path)
        temporary_path.replace(file)
        for directory in (file.parent, file.parent.parent):
            fsync_path(directory)


def _glob_transferable_paths(root: Path, *patterns: str) -> Iterator[str]:
    paths = (str(file.relative_to(root)) for pattern in patterns for file in root.glob(pattern))
    return filter(_TRANSFERABLE_PATH.fullmatch, paths)


def compute_crc32(file: Path) -> int:
    """Return the CRC-32 of `file`, which is used to detect changes."""
    return zlib.crc32(file.read_bytes())


def list_summary_files(root: Path) -> list[str]:
    """Return the sorted paths of all episode summaries, relative to `root`."""
    return sorted(_glob_transferable_paths(root, "episodes/*/summary.json", "episodes/*-import/*/summary.json"))


def list_metadata_files(root: Path) -> dict[str, int]:
    """Return the CRC-32, by relative path, of the small files that name the encoder and the models in use."""
    return {
        path: compute_crc32(root / path)
        for path in _glob_transferable_paths(root, "workspace.json", "models/*.json", "runs/*.json")
    }


def list_model_files(root: Path, all_versions: bool) -> list[str]:
    """Return the relative paths of the finished, and therefore immutable, models.

    They include each run's newest policy version, or with `all_versions` every version.
    """
    paths = [
        path
        for path in _glob_transferable_paths(root, "models/*.safetensors")
        if (root / path.replace(".training.", ".")).exists()
    ]
    for directory in root.glob("runs/*/versions"):
        prefix = directory.relative_to(root)
        names = os.listdir(directory)  # noqa: PTH208 (there are thousands)
        versions = sorted(filter(_TRANSFERABLE_PATH.fullmatch, (f"{prefix}/{name}" for name in names)))
        paths += versions if all_versions else versions[-1:]
    return paths


def list_checkpoint_files(root: Path) -> list[str]:
    """Return the paths of the runs' learner checkpoints, relative to `root`."""
    return list(_glob_transferable_paths(root, "runs/*/checkpoint.safetensors"))
