"""Finds the video frame that belongs to each row of an episode."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.container import InputContainer

from etude.datasets.frame_sources import VideoFrameSource, open_video
from etude_core.errors import EtudeError

MAX_LISTED_OVERLAPS = 5


@dataclass(frozen=True)
class VideoSegment:
    """The part of the video `path` that an episode claims. `end_time_s` is infinite if it runs to the end."""

    path: Path
    start_time_s: float
    end_time_s: float


@dataclass(frozen=True)
class VideoIndex:
    """The presentation times of a video's frames, in ascending order."""

    path: Path
    frame_pts: np.ndarray  # [frames], in the stream's time base
    frame_times_s: np.ndarray  # [frames], from the stream's start
    period_s: float  # the median interval between frames; 0 for a single frame
    is_truncated: bool  # whether the container declares more frames than it has

    @functools.cached_property
    def container(self) -> InputContainer:
        """The open video, which its episodes share. They must be read one at a time."""
        return av.open(str(self.path), "r")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Index the video `path` without decoding it."""
        with open_video(path) as (container, stream):
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            frame_pts = np.unique([packet.pts for packet in packets if packet.pts is not None])
            if not len(frame_pts) or not stream.time_base:
                raise EtudeError(f"{path} is truncated, or its frames have no timestamps.")
            times_s = (frame_pts - (stream.start_time or 0)) * float(stream.time_base)
            period_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0
            return cls(path, frame_pts, times_s, period_s, is_truncated=len(frame_pts) < stream.frames)


def reject_overlapping_segments(segments: dict[int, VideoSegment], rate_hz: float) -> None:
    """Raise `EtudeError` if two of `segments`, by episode index, share more than a rounding error of one video."""
    ordered = sorted(segments.items(), key=lambda item: (item[1].path, item[1].start_time_s))
    overlaps = [
        f"episodes {first_index} and {second_index} in {first.path}"
        for (first_index, first), (second_index, second) in itertools.pairwise(ordered)
        if first.path == second.path and second.start_time_s < first.end_time_s - 1.5 / rate_hz
    ]
    if overlaps:
        suffix = " and more" if len(overlaps) > MAX_LISTED_OVERLAPS else ""
        raise EtudeError(
            f"The video segments of different episodes overlap: {'; '.join(overlaps[:MAX_LISTED_OVERLAPS])}{suffix}. "
            "Some would get another episode's frames; if the dataset was merged, merge it again."
        )


def _match_timestamps(times_s: np.ndarray, row_times_s: np.ndarray, period_s: float, rate_hz: float) -> np.ndarray:
    """Return the index of the nearest of `times_s` for each row. Raise `ValueError` with a clause on a mismatch."""
    if not len(times_s):
        raise ValueError("the video ends before the episode starts")
    if not np.isfinite(row_times_s).all() or (np.diff(row_times_s) < 0).any():
        raise ValueError("the timestamps are missing or not ascending")
    indices = np.searchsorted((times_s[:-1] + times_s[1:]) / 2, row_times_s)
    errors_s = np.abs(times_s[indices] - row_times_s)
    # A video that is slower than the rows ends up to one of its periods before them.
    tolerance_s = max(0.75 * period_s, period_s - 0.5 / rate_hz)
    if (errors_s > tolerance_s).any():
        raise ValueError(f"there is no frame at timestamp {row_times_s[np.argmax(errors_s > tolerance_s)]:.2f} s")
    # A slow loop's wall-clock timestamps and a video with surplus frames fit either pairing.
    is_off_grid = (errors_s > 0.25 * period_s).mean() > 0.25 and np.median(np.diff(row_times_s)) > 1.01 * period_s
    has_surplus_frames = len(times_s) - 1 - indices[-1] > 2
    if abs(period_s * rate_hz - 1) < 0.02 and is_off_grid and has_surplus_frames and (np.diff(indices) != 1).any():
        raise ValueError("the timestamps drift from the frames' times, so the pairing is ambiguous")
    return indices


def align_video(
    video: VideoIndex, segment: VideoSegment, row_times_s: np.ndarray, rate_hz: float, episode_index: int
) -> VideoFrameSource:
    """Pair the rows at `row_times_s` [rows], from the episode's start, with the frames of `segment`.

    With as many frames as rows, row N gets frame N. Otherwise each row gets the frame nearest to its timestamp.
    """
    period_s = video.period_s or 1 / rate_hz
    first, stop = np.searchsorted(
        video.frame_times_s, np.array([segment.start_time_s, segment.end_time_s]) - period_s / 2
    )
    times_s = video.frame_times_s[first:stop] - segment.start_time_s
    indices = np.arange(len(row_times_s))
    if len(times_s) != len(row_times_s):
        try:
            indices = _match_timestamps(times_s, row_times_s, period_s, rate_hz)
        except ValueError as error:
            problem = "is truncated" if video.is_truncated else "does not match the table"
            raise EtudeError(
                f"{video.path} {problem}: episode {episode_index} has {len(row_times_s)} rows and "
                f"{len(times_s)} frames, and {error}."
            ) from error
    return VideoFrameSource(
        path=video.path,
        frame_pts=video.frame_pts[first + indices].tolist(),
        is_copyable=abs(period_s * rate_hz - 1) < 0.02 and bool((np.diff(indices) == 1).all()),
        is_in_row_order=np.array_equal(indices, np.arange(len(indices))),
        shared_container=video.container if first + indices[0] else None,
    )
