"""Resolves each listed episode of a LeRobot dataset to its table and its video segments."""

import itertools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from etude.datasets.lerobot_metadata import DatasetInfo
from etude.datasets.video_alignment import VideoIndex, VideoSegment
from etude_core.errors import EtudeError


def _format_path(root: Path, template: str | None, fields: dict[str, object]) -> Path:
    try:
        path = Path((template or "{none}").replace("\\", "/").format(**fields))
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise EtudeError(f"{root}: info.json's path {template!r} cannot be filled in ({error!r}).") from error
    if path.is_absolute() or ".." in path.parts:
        raise EtudeError(f"{root}: info.json names {path}, which is outside the dataset.")
    return root / path


def resolve_file_path(root: Path, info: DatasetInfo, metadata: dict[str, Any], video_key: str | None = None) -> Path:
    """Return the path of the video `video_key` of the episode `metadata`, or of its table if that is None.

    If the list has no file index, the file is the one numbered as the episode, or else the first.
    """
    prefix = f"videos/{video_key}" if video_key else "data"
    index = metadata["episode_index"]
    chunk_index = metadata.get(f"{prefix}/chunk_index", index // info.chunks_size)
    listed_index = metadata.get(f"{prefix}/file_index")
    paths = []
    for file_index in (index, 0) if listed_index is None else (listed_index,):
        fields: dict[str, object] = {"episode_index": index, "episode_id": index}
        fields |= dict.fromkeys(("chunk_index", "episode_chunk", "chunk"), chunk_index)
        fields |= dict.fromkeys(("file_index", "episode_file"), file_index)
        if video_key:
            fields |= dict.fromkeys(("video_key", "camera_key", "image_key"), video_key)
        paths.append(_format_path(root, info.video_path if video_key else info.data_path, fields))
    return next((path for path in paths if path.is_file()), paths[0])


def _split_video_by_length(path: Path, episodes: list[dict[str, Any]]) -> dict[int, VideoSegment]:
    """Divide a video among `episodes` that have no start times, if it has exactly one frame for each row."""
    times_s = [*VideoIndex.read(path).frame_times_s.tolist(), math.inf]
    lengths = [max(0, episode["length"]) for episode in episodes]
    if len(times_s) - 1 != sum(lengths):
        raise EtudeError(
            f"{path} has {len(times_s) - 1} frames for the {sum(lengths)} rows of {len(episodes)} episodes, "
            "and the list of episodes has no from_timestamp to say where each starts."
        )
    segments = {}
    first = 0
    for episode, length in zip(episodes, lengths, strict=True):
        segments[episode["episode_index"]] = VideoSegment(path, times_s[first], times_s[first + length])
        first += length
    return segments


def resolve_video_segments(
    root: Path, info: DatasetInfo, episode_list: list[dict[str, Any]], video_key: str
) -> dict[int, VideoSegment]:
    """Return the segment of the camera `video_key` by episode index. With no listed end, it ends at the next one."""
    start_column = f"videos/{video_key}/from_timestamp"
    episodes_by_path = defaultdict(list)
    for metadata in episode_list:
        episodes_by_path[resolve_file_path(root, info, metadata, video_key)].append(metadata)
    segments: dict[int, VideoSegment] = {}
    for path, episodes in episodes_by_path.items():
        if len(episodes) > 1 and path.is_file() and not any(start_column in episode for episode in episodes):
            segments |= _split_video_by_length(path, episodes)
            continue
        try:
            episodes.sort(key=lambda episode: float(episode.get(start_column, 0)))
            start_times_s = [float(episode.get(start_column, 0)) for episode in episodes]
            for episode, (start_s, next_start_s) in zip(
                episodes, itertools.pairwise([*start_times_s, math.inf]), strict=True
            ):
                default_end_s = max(next_start_s, start_s + episode["length"] / info.fps)
                end_s = float(episode.get(f"videos/{video_key}/to_timestamp", default_end_s))
                segments[episode["episode_index"]] = VideoSegment(path, start_s, end_s)
        except (TypeError, ValueError) as error:
            raise EtudeError(f"{root}: the list of episodes has a video timestamp that is no number.") from error
    return segments
