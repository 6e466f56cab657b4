"""Reads LeRobot datasets of versions 2.0, 2.1 and 3.0, without LeRobot. The totals in info.json are not trusted."""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from etude.datasets.episode_locations import resolve_file_path, resolve_video_segments
from etude.datasets.frame_sources import FrameSource, ParquetFrameSource, is_depth_video
from etude.datasets.lerobot_metadata import read_episode_list, read_info, read_tasks
from etude.datasets.parquet_io import EpisodeTable, convert_column_to_array
from etude.datasets.video_alignment import VideoIndex, align_video, reject_overlapping_segments
from etude_core.errors import EtudeError

STATE_COLUMN = "observation.state"
ACTION_COLUMN = "action"
STATE_COLUMNS = (STATE_COLUMN, "state", "observation/state", "observation.qpos", "qpos")
ACTION_COLUMNS = (ACTION_COLUMN, "actions")
SUCCESS_COLUMNS = (
    "next.success",
    "next.is_success",
    "is_success",
    "success",
    "is_episode_successful",
    "episode_success",
    "complementary_info.success",
    "complementary_info.is_success",
)
REWARD_COLUMNS = ("next.reward", "reward", "rewards")
INTERVENTION_COLUMNS = ("intervention", "is_intervention", "complementary_info.is_intervention", "intervene_flag")
SENTENCE_COLUMNS = ("task", "prompt", "language_instruction")
TASK_SEPARATOR = ", then "
MAX_LISTED_MISSING_FILES = 3
_SUCCESS_BY_TEXT = {
    "success": True,
    "true": True,
    "1": True,
    "failure": False,
    "fail": False,
    "false": False,
    "0": False,
}


@dataclass(frozen=True)
class EpisodeEntry:
    """An episode of the dataset's list."""

    index: int
    frame_count: int
    table_path: Path  # the table that holds its rows, which may not be the listed one
    metadata: dict[str, Any]  # its row in the list


@dataclass(frozen=True)
class EpisodeRows:
    """An episode's values. A dataset with no states or no actions gives arrays with 0 columns."""

    task: str  # the rows' sentences in order, joined by `TASK_SEPARATOR`; empty if there is none
    states: np.ndarray  # [frames, state values]
    actions: np.ndarray  # [frames, axes]
    is_intervention: np.ndarray | None = None  # bool [frames]; None if the operator drove throughout
    success_flags: dict[str, bool] = field(default_factory=dict)  # by column or metadata key
    rewards: np.ndarray | None = None  # [frames]
    timestamps_s: np.ndarray | None = None  # [frames]
    sentences: tuple[str, ...] = ()  # the parts of `task`


def _parse_success(values: list[Any]) -> bool | None:
    """Return whether any of `values` marks a success, or None if none of them is an outcome."""
    flags = []
    for value in values:
        if isinstance(value, list):
            flags.append(_parse_success(value))
        elif isinstance(value, str):
            flags.append(_SUCCESS_BY_TEXT.get(value.strip().lower()))
        elif isinstance(value, int | float) and np.isfinite(value):
            flags.append(value > 0)
    return any(flags) if any(flag is not None for flag in flags) else None


class LeRobotReader:
    """Opens the dataset in `root`, locates every episode's rows and frames, and checks that the files exist.

    `entries` omits `discarded_indices`, and `camera_keys` omits `missing_camera_keys` and `depth_keys`.
    """

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise EtudeError(f"{root} is not a directory; name the dataset's root, which holds meta/info.json.")
        self.root = root
        self.info = info = read_info(root)
        self.state_column = self._find_feature(STATE_COLUMNS)
        self.action_column = self._find_feature(ACTION_COLUMNS)
        self._tasks = read_tasks(root, info.codebase_version)
        episode_list = read_episode_list(root, info.codebase_version)
        listed_indices = {metadata["episode_index"] for metadata in episode_list}
        self.discarded_indices = listed_indices.intersection(info.discarded_episode_indices or ())
        image_keys = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
        self.depth_keys = [key for key in image_keys if info.features[key].is_depth_map(key)]
        self.camera_keys = [key for key in image_keys if key not in self.depth_keys]
        self.missing_camera_keys: list[str] = []
        self.relocated_indices: list[int] = []  # of episodes whose rows are not in the listed table
        self._open_table = functools.lru_cache(1)(EpisodeTable)
        self._read_video_index = functools.lru_cache(len(image_keys))(VideoIndex.read)
        self._segments = {
            key: resolve_video_segments(root, info, episode_list, key)
            for key in self.camera_keys
            if info.features[key].dtype == "video"
        }
        self.entries = [
            self._make_entry(metadata)
            for metadata in episode_list
            if metadata["episode_index"] not in self.discarded_indices
        ]
        if not self.entries:
            raise EtudeError(f"{root} has no episodes{' but discarded ones' if self.discarded_indices else ''}.")
        self._check_files()
        self.depth_keys += filter(self._has_depth_pixels, self.camera_keys)
        self.camera_keys = [key for key in self.camera_keys if key not in self.depth_keys]
        if not self.camera_keys:
            raise EtudeError(f"{root} has no {'color ' if self.depth_keys else ''}camera.")
        for key in filter(self._segments.__contains__, self.camera_keys):
            segments = {entry.index: self._segments[key][entry.index] for entry in self.entries}
            reject_overlapping_segments(segments, info.fps)

    @property
    def episode_count(self) -> int:
        """The number of `entries`."""
        return len(self.entries)

    def _find_feature(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self.info.features), None)

    @functools.cached_property
    def _table_paths_by_episode(self) -> dict[int, list[Path]]:
        paths = defaultdict(list)
        for path in sorted(self.root.glob("data/**/[!.]*.parquet")):
            for episode_index in self._open_table(path).row_ranges:
                paths[episode_index].append(path)
        return paths

    def _make_entry(self, metadata: dict[str, Any]) -> EpisodeEntry:
        index = metadata["episode_index"]
        path = resolve_file_path(self.root, self.info, metadata)
        if not (path.is_file() and self._open_table(path).count_rows(index)):
            match self._table_paths_by_episode.get(index, []):
                case [actual_path]:
                    path = actual_path
                    self.relocated_indices.append(index)
                case [first_path, second_path, *_]:
                    raise EtudeError(f"Episode {index} is not in {path}, but in both {first_path} and {second_path}.")
        return EpisodeEntry(index, metadata["length"], path, metadata)

    def _check_files(self) -> None:
        """Drop the cameras with no files. Raise `EtudeError` for any other missing file."""
        tables = [path for path in dict.fromkeys(entry.table_path for entry in self.entries) if not path.is_file()]
        missing_videos = {}
        for key, segments in self._segments.items():
            paths = dict.fromkeys(segments[entry.index].path for entry in self.entries)
            missing_videos[key] = [path for path in paths if not path.is_file()]
            if len(missing_videos[key]) == len(paths):
                self.missing_camera_keys.append(key)
        self.camera_keys = [key for key in self.camera_keys if key not in self.missing_camera_keys]
        videos = [path for paths in missing_videos.values() for path in paths]
        if tables or not self.camera_keys or any(missing_videos.get(key) for key in self.camera_keys):
            names = [str(path.relative_to(self.root)) for path in tables + videos]
            suffix = " and more" if len(names) > MAX_LISTED_MISSING_FILES else ""
            if names:
                raise EtudeError(
                    f"{self.root} lacks {len(tables)} table(s) and {len(videos)} video(s): "
                    f"{', '.join(names[:MAX_LISTED_MISSING_FILES])}{suffix}."
                )

    def _has_depth_pixels(self, key: str) -> bool:
        entry = self.entries[0]
        if key in self._segments:
            return is_depth_video(self._segments[key][entry.index].path)
        table = self._open_table(entry.table_path)
        return bool(table.count_rows(entry.index)) and ParquetFrameSource(table, key, entry.index).is_depth_map()

    def _read_sentences(self, entry: EpisodeEntry, table: pa.RecordBatch) -> tuple[str, ...]:
        """Return the episode's sentences in row order: by `task_index`, from a text column, or from the list."""
        candidates: list[list[Any]] = []
        if "task_index" in table.schema.names:
            task_indices = convert_column_to_array(table["task_index"], entry.table_path)[:, 0]
            candidates.append([self._tasks.get(index) for index in task_indices.tolist()])
        candidates += [table[name].to_pylist() for name in SENTENCE_COLUMNS if name in table.schema.names]
        listed = entry.metadata.get("tasks", entry.metadata.get("task"))
        listed = listed if isinstance(listed, list) else [listed]
        # Several listed sentences may be steps or paraphrases, in any order, so they are not used.
        if len({str(text) for text in listed if text}) == 1:
            candidates.append([self._tasks.get(text) if isinstance(text, int) else text for text in listed])
        for texts in candidates:
            runs = itertools.groupby(text for text in texts if isinstance(text, str) and text.strip())
            if sentences := tuple(text for text, _ in runs):
                return sentences
        return ()

    def _read_values(self, entry: EpisodeEntry, table: pa.RecordBatch, name: str | None) -> np.ndarray:
        """Return the column `name` as [rows, values], or an array with 0 columns if `name` is None."""
        if name is None:
            return np.zeros((len(table), 0))
        location = f"{entry.table_path}: episode {entry.index}"
        if name not in table.schema.names:
            raise EtudeError(f"{location} has no column {name}, which info.json declares.")
        values = convert_column_to_array(table[name], entry.table_path)
        if values.shape[1] != (expected_size := int(np.prod(self.info.features[name].shape))):
            raise EtudeError(
                f"{location} has {values.shape[1]} values in each {name}, and info.json says {expected_size}."
            )
        if not np.isfinite(values).all():
            raise EtudeError(f"{location} has an {name} that is missing or not finite.")
        return values

    def read_rows(self, entry: EpisodeEntry) -> EpisodeRows:
        """Read an episode's values. Raise `EtudeError` if they are not finite, or disagree with the metadata."""
        names = [name for name in (self.state_column, self.action_column) if name]
        names += [
            "task_index",
            "timestamp",
            *SENTENCE_COLUMNS,
            *SUCCESS_COLUMNS,
            *REWARD_COLUMNS,
            *INTERVENTION_COLUMNS,
        ]
        batches = list(self._open_table(entry.table_path).iter_batches(entry.index, names))
        if (row_count := sum(map(len, batches))) != entry.frame_count or not row_count:
            raise EtudeError(
                f"{entry.table_path}: episode {entry.index} has {row_count} rows, "
                f"and the list of episodes says {entry.frame_count}."
            )
        table = pa.concat_batches(batches)

        def read_scalars(candidates: tuple[str, ...]) -> np.ndarray | None:
            name = next((name for name in candidates if name in table.schema.names), None)
            return None if name is None else convert_column_to_array(table[name], entry.table_path).max(1)

        flags = {name: table[name].to_pylist() for name in SUCCESS_COLUMNS if name in table.schema.names}
        flags |= {f"{name} in the episode list": [entry.metadata.get(name)] for name in SUCCESS_COLUMNS}
        interventions = read_scalars(INTERVENTION_COLUMNS)
        sentences = self._read_sentences(entry, table)
        steps = [text.strip().removesuffix(".") for text in sentences[:-1]]
        return EpisodeRows(
            task=TASK_SEPARATOR.join([*steps, *sentences[-1:]]),
            states=self._read_values(entry, table, self.state_column),
            actions=self._read_values(entry, table, self.action_column),
            is_intervention=None if interventions is None or np.isnan(interventions).all() else interventions > 0,
            success_flags={name: flag for name, cells in flags.items() if (flag := _parse_success(cells)) is not None},
            rewards=read_scalars(REWARD_COLUMNS),
            timestamps_s=read_scalars(("timestamp",)),
            sentences=sentences,
        )

    def open_frame_source(self, entry: EpisodeEntry, rows: EpisodeRows, key: str) -> FrameSource:
        """Return the frames of the camera `key`, one for each of the episode's `rows`."""
        if key not in self._segments:
            return ParquetFrameSource(self._open_table(entry.table_path), key, entry.index)
        times_s = rows.timestamps_s
        if times_s is None or not np.nan_to_num(times_s).any():  # some recorders leave the column at 0
            times_s = np.arange(entry.frame_count) / self.info.fps
        segment = self._segments[key][entry.index]
        return align_video(self._read_video_index(segment.path), segment, times_s, self.info.fps, entry.index)
