"""The learning curves of a practice run, for the page, the report and TensorBoard."""

import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from etude.reporting.scalar_writer import ScalarWriter
from etude.ui.state import RECENT_EPISODE_COUNT
from etude_core.schema.episode_records import EpisodeSummary


class LearningCurvePoint(NamedTuple):
    """Statistics of the most recent labeled episodes."""

    minutes: float  # of the robot's motion so far, in any episode
    success: float
    unaided_success: float
    takeover: float  # the fraction of steps that the operator drove
    cycle_seconds: float  # the mean duration of the successes; NaN if there are none


def compute_learning_curve(episodes: list[EpisodeSummary]) -> Iterator[LearningCurvePoint]:
    """Yield one point for each labeled episode, over a window of `RECENT_EPISODE_COUNT` labeled episodes."""
    motion_time_s = 0.0
    window: deque[EpisodeSummary] = deque(maxlen=RECENT_EPISODE_COUNT)
    for episode in episodes:
        motion_time_s += episode.duration_s
        if not episode.is_labeled:
            continue
        window.append(episode)
        successes = [summary for summary in window if summary.outcome == "success"]
        step_count = sum(summary.step_count for summary in window)
        yield LearningCurvePoint(
            minutes=motion_time_s / 60,
            success=len(successes) / len(window),
            unaided_success=sum(not summary.operator_steps for summary in successes) / len(window),
            takeover=sum(summary.operator_steps for summary in window) / max(1, step_count),
            cycle_seconds=sum(summary.duration_s for summary in successes) / len(successes) if successes else math.nan,
        )


class TensorBoardLogger:
    """Writes the `practice/*` scalars, whose step is seconds of robot motion."""

    def __init__(self, log_directory: Path) -> None:
        # Each session rewrites the whole curve, since labels may have changed.
        for stale_path in log_directory.glob("events.out.tfevents.*"):
            stale_path.unlink()
        self._writer = ScalarWriter(log_directory)
        self._written_count = 0

    def log_episodes(self, episodes: list[EpisodeSummary]) -> None:
        """Write the points of the learning curve of `episodes` that are not written yet."""
        for point in list(compute_learning_curve(episodes))[self._written_count :]:
            scalars = {
                "practice/minutes": point.minutes,
                "practice/success": point.success,
                "practice/unaided_success": point.unaided_success,
                "practice/takeover": point.takeover,
                "practice/cycle_seconds": point.cycle_seconds,
            }
            for tag, value in scalars.items():
                if not math.isnan(value):
                    self._writer.add_scalar(tag, value, round(60 * point.minutes))
            self._written_count += 1

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()
