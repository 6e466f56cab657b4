"""Writes episodes as a LeRobot 3.0 dataset, with one table for each episode and one video for each of its cameras."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from etude.datasets import image_instructions
from etude.datasets.dataset_profile import ROBOT_SPEC_FILE, ROBOT_SPEC_FORMAT_VERSION
from etude.datasets.frame_alignment import iter_action_frames
from etude.datasets.lerobot_reader import ACTION_COLUMN, STATE_COLUMN
from etude.datasets.policy_episodes import write_policy_episode_indices
from etude.datasets.robot_types import get_lerobot_names
from etude.datasets.video_output import open_video_writer
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, RobotSpec
from etude_core.storage.atomic_io import fsync_path, write_atomically, write_json
from etude_core.storage.episode_store import Episode

DATA_PATH_TEMPLATE = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH_TEMPLATE = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
KEYFRAME_INTERVAL_FRAMES = 2  # as in LeRobot, whose trainers read frames in random order
PERCENTILES = (1, 10, 50, 90, 99)
PIXEL_SAMPLE_COUNT = 2000  # of each video, for its statistics

ProgressFunction = Callable[[Episode], np.ndarray]  # returns the reward's progress, [observed ticks]


def _compute_statistics(rows: np.ndarray, frame_count: int) -> dict[str, list[Any]]:
    rows = rows.astype(float)
    statistics = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    statistics |= {f"q{percent:02}": np.percentile(rows, percent, axis=0) for percent in PERCENTILES}
    return {name: values.tolist() for name, values in statistics.items()} | {"count": [frame_count]}


def _write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)
    fsync_path(path)


def _convert_to_arrow(values: np.ndarray) -> pa.Array:
    """Convert [rows, values] to a column of fixed-size lists, or of scalars if each row has one value."""
    if values.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.array(values[:, 0])


def _is_teleoperated(episode: Episode) -> bool:
    is_operator = all(tick.motion.source == "operator" for tick in episode.ticks if tick.motion)
    return episode.summary.start.purpose == "demonstration" and is_operator


def _make_columns(episode: Episode, progress_function: ProgressFunction | None) -> dict[str, np.ndarray]:
    """Return the episode's columns by name, each [actions, values]."""
    ticks = [tick for tick in episode.ticks if tick.motion]
    steps = np.arange(len(ticks))
    is_success = episode.summary.outcome == "success"
    is_last = steps == steps[-1]
    is_operator = np.array([bool(tick.motion and tick.motion.source == "operator") for tick in ticks])
    columns = {
        STATE_COLUMN: np.array([tick.inputs.state for tick in ticks], np.float32),
        ACTION_COLUMN: episode.sent_actions.astype(np.float32),
        "next.reward": (is_last & is_success).astype(np.float32),
        "next.done": is_last,
        "next.success": is_last & is_success,
        "next.truncated": is_last & (not is_success) & (episode.summary.termination_reason == "time_limit"),
        "intervention": is_operator & (not _is_teleoperated(episode)),
        "timestamp": (steps / episode.header.spec.rate_hz).astype(np.float32),
        "frame_index": steps,
    }
    if progress_function:
        observed_steps = [tick.step for tick in episode.observed_ticks]
        columns["next.progress"] = np.interp(steps + 1, observed_steps, progress_function(episode)).astype(np.float32)
    return {name: values.reshape(len(steps), -1) for name, values in columns.items()}


def _scale_camera(camera: CameraSpec, width: int | None) -> CameraSpec:
    """Scale `camera` to `width` px. Both sides are rounded to even numbers, which H.264 requires."""
    scale = (width or camera.width) / camera.width
    return CameraSpec(camera.name, *(2 * max(1, round(scale * side / 2)) for side in (camera.width, camera.height)))


class LeRobotWriter:
    """Writes a dataset in `root`. Call `add_episode` for each episode of `robot`, and then `write_metadata`."""

    def __init__(
        self,
        root: Path,
        robot: RobotSpec,
        robot_type: str,
        width: int | None,
        progress_function: ProgressFunction | None,
    ) -> None:
        self._root = root
        self._robot = robot
        self._robot_type = robot_type
        self._policy_episode_indices: list[int] = []
        self._progress_function = progress_function
        self._cameras = {f"observation.images.{camera.name}": _scale_camera(camera, width) for camera in robot.cameras}
        self._task_indices: dict[str, int] = {}
        self._image_instructions: dict[int, list[Instruction]] = {}  # by episode index
        self._episode_rows: list[dict[str, Any]] = []
        self._column_parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.frame_count = 0

    def _write_video(self, episode: Episode, camera: CameraSpec, path: Path) -> np.ndarray:
        """Write the video, and return sampled pixels in [0, 1] as [samples, 3, 1, 1], for LeRobot's statistics."""
        path.parent.mkdir(parents=True, exist_ok=True)
        size = (camera.width, camera.height)
        rng = np.random.default_rng(0)
        samples_per_frame = 1 + PIXEL_SAMPLE_COUNT // episode.summary.step_count
        pixels = []
        with open_video_writer(path, size, self._robot.rate_hz, KEYFRAME_INTERVAL_FRAMES) as video:
            for image in iter_action_frames(episode, camera.name):
                resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
                video.add_frame(resized, 0)
                pixels.append(rng.choice(resized.reshape(-1, 3), samples_per_frame))
        return np.concatenate(pixels).astype(np.float32)[..., None, None] / 255

    def add_episode(self, episode: Episode) -> None:
        """Write the table and the videos of `episode`, with one row and one frame for each action."""
        index = len(self._episode_rows)
        task = episode.summary.start.instruction.plain_text
        if any(instruction.images for instruction in episode.summary.instructions):
            self._image_instructions[index] = episode.summary.instructions
        if not _is_teleoperated(episode):
            self._policy_episode_indices.append(index)
        location = {"chunk_index": index // FILES_PER_CHUNK, "file_index": index % FILES_PER_CHUNK}
        columns = _make_columns(episode, self._progress_function)
        steps = columns["frame_index"]
        columns["episode_index"] = np.full_like(steps, index)
        columns["index"] = self.frame_count + steps
        columns["task_index"] = np.full_like(steps, self._task_indices.setdefault(task, len(self._task_indices)))
        table = pa.table({name: _convert_to_arrow(values) for name, values in columns.items()})
        _write_table(self._root / DATA_PATH_TEMPLATE.format(**location), table)

        row = {"episode_index": index, "tasks": [task], "length": len(steps)}
        row |= {f"data/{name}": value for name, value in location.items()}
        row |= {"dataset_from_index": self.frame_count, "dataset_to_index": self.frame_count + len(steps)}
        time_range = {"from_timestamp": 0.0, "to_timestamp": len(steps) / self._robot.rate_hz}
        for key, camera in self._cameras.items():
            video_path = self._root / VIDEO_PATH_TEMPLATE.format(video_key=key, **location)
            columns[key] = self._write_video(episode, camera, video_path)
            row |= {f"videos/{key}/{name}": value for name, value in (location | time_range).items()}
        for key, values in columns.items():
            self._column_parts[key].append(values)
            row |= {f"stats/{key}/{name}": value for name, value in _compute_statistics(values, len(steps)).items()}
        self._episode_rows.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
        self.frame_count += len(steps)

    def _describe_features(self) -> dict[str, dict[str, object]]:
        robot = self._robot
        features: dict[str, dict[str, object]] = {
            key: {"dtype": parts[0].dtype.name, "shape": parts[0].shape[1:], "names": None}
            for key, parts in self._column_parts.items()
        }
        features[STATE_COLUMN]["names"] = get_lerobot_names(robot, robot.state_names)
        features[ACTION_COLUMN]["names"] = get_lerobot_names(robot, robot.action_space.names)
        for key, camera in self._cameras.items():
            video: dict[str, object] = {"height": camera.height, "width": camera.width, "channels": 3, "fps": self._fps}
            video |= {"codec": "h264", "pix_fmt": "yuv420p", "g": KEYFRAME_INTERVAL_FRAMES}
            features[key] = {
                "dtype": "video",
                "shape": (camera.height, camera.width, 3),
                "names": ["height", "width", "channels"],
                "info": {f"video.{name}": value for name, value in video.items()} | {"has_audio": False},
            }
        return features

    @property
    def _fps(self) -> float:
        rate_hz = self._robot.rate_hz
        return int(rate_hz) if rate_hz == int(rate_hz) else rate_hz

    def _write_tasks(self, path: Path) -> None:
        # LeRobot reads the tasks with pandas, and needs the sentences as the index.
        columns = [
            {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
            for name, pandas_type, numpy_type in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
        ]
        pandas_metadata = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        tasks = pa.table({"task_index": list(self._task_indices.values()), "task": list(self._task_indices)})
        _write_table(path, tasks.replace_schema_metadata({"pandas": pandas_metadata}))

    def write_metadata(self) -> None:
        """Write `meta/`: LeRobot's episode list, tasks, statistics and info, and Etude's own files."""
        directory = self._root / "meta"
        episode_count = len(self._episode_rows)
        _write_table(directory / "episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(self._episode_rows))
        self._write_tasks(directory / "tasks.parquet")
        statistics = {
            key: _compute_statistics(np.concatenate(parts), self.frame_count)
            for key, parts in self._column_parts.items()
        }
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "fps": self._fps,
            "total_episodes": episode_count,
            "total_frames": self.frame_count,
            "total_tasks": len(self._task_indices),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{episode_count}"},
            "data_path": DATA_PATH_TEMPLATE,
            "video_path": VIDEO_PATH_TEMPLATE,
            "features": self._describe_features(),
        }
        write_atomically(directory / "stats.json", json.dumps(statistics, indent=1).encode())
        write_atomically(directory / "info.json", json.dumps(info, indent=1).encode())
        if self._image_instructions:
            image_instructions.write_image_instructions(self._root, self._image_instructions)
        write_policy_episode_indices(self._root, self._policy_episode_indices)
        write_json(self._root / ROBOT_SPEC_FILE, self._robot, ROBOT_SPEC_FORMAT_VERSION)
