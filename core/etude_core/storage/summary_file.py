"""An episode's `summary.json`, and its recovery from a backup or from the journal."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from etude_core.errors import DamagedFileError
from etude_core.schema.episode_records import EpisodeHeader, EpisodeSummary
from etude_core.storage.atomic_io import read_json, write_json
from etude_core.storage.journal import FORMAT_VERSION, read_journal

JOURNAL_FILENAME = "journal.bin"
SUMMARY_FILENAME = "summary.json"  # has the current label; the journal's last record keeps the original one
BACKUP_FILENAME = "summary.backup.json"  # a copy of an edited summary, since the journal has no edits


@dataclass(frozen=True)
class StoredSummary:
    """A summary, and a description of its recovery if `summary.json` did not hold it."""

    summary: EpisodeSummary
    recovery_note: str | None = None


def write_edited_summary(directory: Path, summary: EpisodeSummary) -> None:
    """Write `summary` and its backup in the episode's `directory`."""
    for filename in (BACKUP_FILENAME, SUMMARY_FILENAME):
        write_json(directory / filename, summary, FORMAT_VERSION)


def read_recorded_summary(directory: Path) -> EpisodeSummary | None:
    """Return the last record of the journal in `directory`, or None if the journal is incomplete or damaged."""
    with contextlib.suppress(DamagedFileError):
        match read_journal(directory / JOURNAL_FILENAME):
            case [EpisodeHeader(), *_, EpisodeSummary() as summary]:
                return summary
    return None


def _read_valid_summary(path: Path) -> EpisodeSummary | None:
    with contextlib.suppress(DamagedFileError):
        return read_json(path, EpisodeSummary, FORMAT_VERSION)
    return None


def is_summary_intact(directory: Path) -> bool:
    """Return whether `directory` has a valid `summary.json` of the episode that it is named after."""
    summary = _read_valid_summary(directory / SUMMARY_FILENAME)
    return summary is not None and summary.episode == directory.name


def read_stored_summary(directory: Path) -> StoredSummary | None:
    """Return the summary in `directory`, or None if the episode was never finalized. Nothing is written.

    A missing or damaged `summary.json`, or one of another episode, is replaced by its backup or else by the
    journal's last record. Raise `DamagedFileError` if neither is readable.
    """
    path = directory / SUMMARY_FILENAME
    summary = _read_valid_summary(path)
    if summary and summary.episode == directory.name:
        return StoredSummary(summary)
    recorded = read_recorded_summary(directory)
    if summary and (recorded is None or recorded.episode == summary.episode):
        return StoredSummary(summary)  # the directory was copied or renamed
    problem = f"{path} is {'damaged' if path.exists() else 'missing'}"
    backup = _read_valid_summary(directory / BACKUP_FILENAME)
    if backup and backup.episode == (recorded.episode if recorded else directory.name):
        return StoredSummary(backup, f"{problem}, so its backup is used, with the label {backup.outcome}.")
    if recorded:
        return StoredSummary(
            recorded,
            f"{problem}, so the journal's summary is used. Its label is {recorded.outcome}, as recorded; "
            f"if that was changed later, run `etude episodes --label {recorded.episode} OUTCOME`.",
        )
    if path.exists():
        raise DamagedFileError(f"{problem}, and so is its journal; restore them, or move {directory} away.")
    return None
