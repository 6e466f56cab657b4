"""The append-only file that holds an episode's records."""

import struct
import zlib
from pathlib import Path

import msgspec

from etude_core.errors import DamagedFileError
from etude_core.schema.episode_records import EpisodeHeader, EpisodeSummary, Tick
from etude_core.storage.atomic_io import (
    RetryingFileWriter,
    WriteRetryPolicy,
    check_format_version,
    fsync_path,
    write_without_retry,
)

FORMAT_VERSION = 1
JournalRecord = EpisodeHeader | Tick | EpisodeSummary

_MAGIC = b"ETUDEJNL"
_FILE_HEADER = struct.Struct("<8sI")  # magic, format
_RECORD_PREFIX = struct.Struct("<II")  # length and CRC-32 of the msgpack that follows
_decoder = msgspec.msgpack.Decoder(JournalRecord)


class JournalWriter:
    """Writes a journal: a file header, then length-prefixed and checksummed msgpack records."""

    def __init__(self, path: Path, retry_policy: WriteRetryPolicy = write_without_retry) -> None:
        self._path = path
        self._file = RetryingFileWriter(path, retry_policy)
        self._file.write(_FILE_HEADER.pack(_MAGIC, FORMAT_VERSION))

    def append(self, record: JournalRecord) -> None:
        """Append one record."""
        body = msgspec.msgpack.encode(record)
        self._file.write(_RECORD_PREFIX.pack(len(body), zlib.crc32(body)) + body)

    def close(self) -> None:
        """Close the file and flush it to disk."""
        self._file.close()
        fsync_path(self._path)


def read_journal(path: Path) -> list[JournalRecord]:
    """Return the records before the first truncated or corrupt one, which a crash may leave at the end."""
    if not path.is_file():
        raise DamagedFileError(f"{path} is missing.")
    content = memoryview(path.read_bytes())
    if len(content) < _FILE_HEADER.size or content[: len(_MAGIC)] != _MAGIC:
        raise DamagedFileError(f"{path} is not an episode journal.")
    check_format_version(path, _FILE_HEADER.unpack_from(content)[1], FORMAT_VERSION)
    records = []
    offset = _FILE_HEADER.size
    while offset + _RECORD_PREFIX.size < len(content):
        length, checksum = _RECORD_PREFIX.unpack_from(content, offset)
        offset += _RECORD_PREFIX.size + length
        body = content[offset - length : offset]
        if not length or len(body) < length or zlib.crc32(body) != checksum:
            break
        records.append(_decoder.decode(body))
    return records
