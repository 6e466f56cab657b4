"""A workspace's episodes. Each is a directory with a journal, one video per camera and a summary."""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from etude_core.errors import DamagedFileError, EtudeError, emit_warning
from etude_core.schema.episode_records import EpisodeHeader, EpisodeSummary, Outcome, Tick
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import NAME_PATTERN
from etude_core.storage.atomic_io import WriteRetryPolicy, fsync_path, write_json, write_without_retry
from etude_core.storage.journal import FORMAT_VERSION, JournalWriter, read_journal
from etude_core.storage.summary_file import (
    BACKUP_FILENAME,
    JOURNAL_FILENAME,
    SUMMARY_FILENAME,
    StoredSummary,
    read_stored_summary,
    write_edited_summary,
)
from etude_core.storage.video import VideoWriter, has_frame_count, read_video

REPAIR_HINT = "`etude episodes --repair`"

# Series of imported demonstrations that are not known to show the workspace's rig.
OTHER_ROBOTS_SERIES = "other-robots"
NO_RIG_SERIES = "no-rig"

# The prefix of an imported episode's name, and the name of its parent directory.
_IMPORT_BATCH_PATTERN = re.compile(r"[\d-]+-import(?=\.)")


def get_video_path(directory: Path, camera: str) -> Path:
    """Return the path of `camera`'s video in an episode's `directory`."""
    return directory / f"{camera}.mp4"


def format_damage_warning(episode: str, damage: str) -> str:
    """Return the warning that `episode` is skipped for the reason `damage`, with the remedy."""
    return f"Episode {episode} is skipped: {damage} Restore the file, or run `etude episodes --delete {episode}`."


class EpisodeWriter:
    """Writes one episode. It is not listed until `finalize_episode` has run."""

    def __init__(
        self,
        directory: Path,
        header: EpisodeHeader,
        record_video: bool = True,
        retry_policy: WriteRetryPolicy = write_without_retry,
    ) -> None:
        """Create `directory`. If `record_video` is False, the caller must put each camera's video in it."""
        retry_policy(lambda: directory.mkdir(parents=True))
        fsync_path(directory.parent)
        self.directory = directory
        self._retry_policy = retry_policy
        self._journal = JournalWriter(directory / JOURNAL_FILENAME, retry_policy)
        self._journal.append(header)
        self._videos = {
            camera.name: VideoWriter(
                get_video_path(directory, camera.name),
                camera.width,
                camera.height,
                header.spec.rate_hz,
                retry_policy=retry_policy,
            )
            for camera in header.spec.cameras
            if record_video
        }

    def add_tick(self, tick: Tick, images: dict[str, np.ndarray]) -> None:
        """Append `tick`, and a frame for each camera in `images`: RGB uint8 [height, width, 3]."""
        for camera, image in images.items():
            self._videos[camera].add_frame(image, tick.step)
        self._journal.append(tick)

    def finalize_episode(self, summary: EpisodeSummary) -> None:
        """Flush the videos and the journal, then write `summary`."""
        for video in self._videos.values():
            video.close()
        self._journal.append(summary)
        self._journal.close()
        self._retry_policy(lambda: write_json(self.directory / SUMMARY_FILENAME, summary, FORMAT_VERSION))


@dataclass(frozen=True)
class Episode:
    """A stored episode. Its frames are decoded on demand."""

    directory: Path
    header: EpisodeHeader
    ticks: list[Tick]
    summary: EpisodeSummary

    @property
    def observed_ticks(self) -> list[Tick]:
        """The tick of each decision, followed by the tick of the final observation."""
        return [tick for tick in self.ticks if tick.observed]

    @property
    def sent_actions(self) -> np.ndarray:
        """The actions [steps, axes] that were sent to the robot, after takeover and the safety filter."""
        rows = [tick.motion.sent_action for tick in self.ticks if tick.motion]
        return np.array(rows).reshape(-1, len(self.header.spec.action_space.names))

    def iter_images(self, camera: str) -> Iterator[tuple[Tick, np.ndarray]]:
        """Yield each tick that has a frame from `camera`, with that frame: RGB uint8 [height, width, 3]."""
        path = get_video_path(self.directory, camera)
        try:
            yield from zip((tick for tick in self.ticks if camera in tick.frame_times), read_video(path), strict=True)
        except ValueError as error:
            raise DamagedFileError(f"{path} does not hold the frames that its journal lists.") from error

    def iter_observations(self, ticks: Sequence[Tick] | None = None) -> Iterator[tuple[Tick, dict[str, np.ndarray]]]:
        """Yield each of `ticks`, by default the observed ones, with its frame from every camera by name."""
        ticks = self.observed_ticks if ticks is None else ticks
        tick_ids = set(map(id, ticks))
        names = [camera.name for camera in self.header.spec.cameras]
        videos = [(image for tick, image in self.iter_images(name) if id(tick) in tick_ids) for name in names]
        for tick, *images in zip(ticks, *videos, strict=True):
            yield tick, dict(zip(names, images, strict=True))


@dataclass(frozen=True)
class EpisodeScan:
    """The contents of a store's directory."""

    summaries: list[EpisodeSummary]  # oldest first
    problems: list[str]  # one message for each summary that was recovered and each directory that was skipped
    unfinished_directories: list[Path]  # of the open episode, and of those that a crash interrupted


@dataclass(frozen=True)
class EpisodeStore:
    """The episodes under the directory `root`."""

    root: Path

    def create_writer(
        self, header: EpisodeHeader, retry_policy: WriteRetryPolicy = write_without_retry
    ) -> EpisodeWriter:
        """Start writing the episode that `header` describes."""
        return EpisodeWriter(self.root / header.episode, header, retry_policy=retry_policy)

    @contextlib.contextmanager
    def open_import_batch(self) -> Iterator[tuple[str, Path]]:
        """Yield a prefix for episode names and a staging directory to write the episodes in.

        They are committed atomically on exit. The caller must hold the workspace lock.
        """
        batch_name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-import"
        staging_directory = self.root / ".import.partial"
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by an interrupted import
        try:
            yield f"{batch_name}.", staging_directory
            if staging_directory.exists():
                staging_directory.rename(self.root / batch_name)
                fsync_path(self.root)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _list_directories(self) -> list[Path]:
        """Return every directory that may hold an episode, oldest first. Hidden ones are ignored."""
        directories: list[Path] = []
        for directory in self.root.glob("[!.]*/"):
            is_batch = "-import" in directory.name and not any(
                (directory / filename).exists() for filename in (JOURNAL_FILENAME, SUMMARY_FILENAME)
            )
            directories += directory.glob("[!.]*/") if is_batch else [directory]
        return sorted(directories, key=lambda directory: f"{directory}/")

    def scan_episodes(self) -> EpisodeScan:
        """Read every summary. A journal is read only if its summary is unusable."""
        scan = EpisodeScan([], [], [])
        for directory in self._list_directories():
            try:
                stored = read_stored_summary(directory)
            except (DamagedFileError, OSError) as error:
                scan.problems.append(f"An episode is skipped: {error}")
                continue
            if stored is None:
                scan.unfinished_directories.append(directory)
                continue
            name = stored.summary.episode
            if (expected_directory := self.get_directory(name)) == directory:
                scan.summaries.append(stored.summary)
                if stored.recovery_note:
                    scan.problems.append(f"{stored.recovery_note} {REPAIR_HINT} writes the file again.")
            elif expected_directory.exists():
                scan.problems.append(f"{directory} is skipped: it is a copy of episode {name}; move it away.")
            else:
                scan.problems.append(f"{directory} is skipped: it holds episode {name}; {REPAIR_HINT} renames it.")
        return scan

    def list_summaries(self) -> list[EpisodeSummary]:
        """Return the summaries of the finalized episodes, oldest first, and warn of each problem of the scan."""
        scan = self.scan_episodes()
        for problem in scan.problems:
            emit_warning(problem)
        return scan.summaries

    def repair_episodes(self) -> list[str]:
        """Store each recovered summary, and give each renamed directory its episode's name. Return what was done.

        A damaged `summary.json` is kept as `summary.json.damaged`. The caller must hold the workspace lock.
        """
        repairs = []
        for directory in self._list_directories():
            try:
                stored = read_stored_summary(directory)
            except DamagedFileError, OSError:
                continue
            if stored is None:
                continue
            if (expected_directory := self.get_directory(stored.summary.episode)) != directory:
                if expected_directory.exists():
                    continue
                expected_directory.parent.mkdir(exist_ok=True)
                directory.rename(expected_directory)
                repairs.append(f"Renamed {directory} to {expected_directory}.")
            if stored.recovery_note:
                if (path := expected_directory / SUMMARY_FILENAME).exists():
                    path.replace(path.with_name(f"{SUMMARY_FILENAME}.damaged"))
                self.update_summary(stored.summary)
                repairs.append(f"Wrote {path}, with the label {stored.summary.outcome}.")
        return repairs

    def get_directory(self, episode: str) -> Path:
        """Return the directory of `episode`, which may not exist. Raise `EtudeError` if the name is invalid."""
        if not re.match(NAME_PATTERN, episode):
            raise EtudeError(f"There is no episode {episode!r}; `etude episodes` lists them.")
        batch = _IMPORT_BATCH_PATTERN.match(episode)
        return self.root / batch[0] / episode if batch else self.root / episode

    def _read_stored_summary(self, episode: str) -> StoredSummary:
        stored = read_stored_summary(self.get_directory(episode))
        if stored is None or stored.summary.episode != episode:
            raise DamagedFileError(f"There is no episode {episode!r}; `etude episodes` lists them.")
        return stored

    def read_summary(self, episode: str) -> EpisodeSummary:
        """Return the summary of `episode`, with its current label. Warn if it had to be recovered."""
        stored = self._read_stored_summary(episode)
        if stored.recovery_note:
            emit_warning(f"{stored.recovery_note} {REPAIR_HINT} writes the file again.")
        return stored.summary

    def list_video_paths(self, episode: str) -> list[Path]:
        """Return the existing video file of each camera of `episode`, sorted by name. Other files are ignored."""
        self._read_stored_summary(episode)
        directory = self.get_directory(episode)
        with contextlib.suppress(DamagedFileError):
            match read_journal(directory / JOURNAL_FILENAME):
                case [EpisodeHeader() as header, *_]:
                    paths = (get_video_path(directory, camera.name) for camera in header.spec.cameras)
                    return sorted(filter(Path.is_file, paths))
        return sorted(path for path in directory.glob("*.mp4") if re.match(NAME_PATTERN, path.stem))

    def load(self, episode: str) -> Episode:
        """Read the journal and the summary of `episode`. Raise `DamagedFileError` if it is missing or damaged."""
        summary = self.read_summary(episode)
        directory = self.get_directory(episode)
        match read_journal(directory / JOURNAL_FILENAME):
            case [EpisodeHeader() as header, *records, EpisodeSummary()] if header.episode == episode:
                return Episode(directory, header, [record for record in records if isinstance(record, Tick)], summary)
        raise DamagedFileError(f"{directory / JOURNAL_FILENAME} is truncated, corrupt or of another episode.")

    def find_damage(self, episode: str) -> str | None:
        """Return a message if the journal or a video of `episode` is missing or damaged, or else None."""
        try:
            stored = self.load(episode)
        except DamagedFileError as error:
            return str(error)
        for camera in stored.header.spec.cameras:
            path = get_video_path(stored.directory, camera.name)
            frame_count = sum(camera.name in tick.frame_times for tick in stored.ticks)
            if frame_count and not has_frame_count(path, frame_count):
                return f"{path} is missing, or does not hold the {frame_count} frames that its journal lists."
        return None

    def select_intact(self, summaries: Iterable[EpisodeSummary]) -> list[EpisodeSummary]:
        """Return the `summaries` whose journal and videos are intact, and warn of each of the others."""
        intact = []
        for summary in summaries:
            if damage := self.find_damage(summary.episode):
                emit_warning(format_damage_warning(summary.episode, damage))
            else:
                intact.append(summary)
        return intact

    def update_summary(self, summary: EpisodeSummary) -> None:
        """Replace the stored summary of `summary.episode`. The journal keeps the recorded one."""
        write_edited_summary(self.get_directory(summary.episode), summary)

    def set_image_instruction(self, episode: str, image_instruction: Instruction | None) -> None:
        """Store the crop-annotated instruction of `episode`. None records that no crop was found."""
        summary = self.read_summary(episode)
        self.update_summary(replace(summary, image_instruction=image_instruction or summary.start.instruction))

    def relabel_episode(self, episode: str, outcome: Outcome) -> EpisodeSummary:
        """Store `outcome` as the operator's label of `episode`, and return the updated summary."""
        summary = replace(self._read_stored_summary(episode).summary, outcome=outcome, is_auto_labeled=False)
        self.update_summary(summary)
        return summary

    def move_episode(self, episode: str, destination: EpisodeStore) -> None:
        """Move the directory of `episode`, even a damaged one, to `destination`. Nothing there is overwritten."""
        source_directory = self.get_directory(episode)
        destination_directory = destination.get_directory(episode)
        if destination_directory.exists():
            raise EtudeError(f"{destination_directory} exists already; move it away first.")
        destination_directory.parent.mkdir(parents=True, exist_ok=True)
        source_directory.rename(destination_directory)
        for directory in (source_directory.parent, destination_directory.parent):
            fsync_path(directory)

    def has_episode(self, episode: str) -> bool:
        """Return whether the directory of `episode` has a journal or a summary, in any condition."""
        directory = self.get_directory(episode)
        return any((directory / name).exists() for name in (JOURNAL_FILENAME, SUMMARY_FILENAME, BACKUP_FILENAME))
