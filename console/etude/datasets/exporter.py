"""Selects a workspace's episodes and exports them as a LeRobot dataset."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from etude.datasets.export_staging import stage_export
from etude.datasets.lerobot_writer import LeRobotWriter, ProgressFunction
from etude.datasets.robot_types import get_robot_type
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodePurpose
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace


@dataclass(frozen=True)
class ExportSelection:
    """The episodes to export, and the counts of those that passed the filters but were not asked for."""

    names: list[str]
    failure_count: int  # among `names`
    omitted_failure_count: int
    omitted_evaluation_count: int

    @property
    def notes(self) -> list[str]:
        """A sentence about the included failures, and about each kind of omitted episode."""
        counts = {
            "{} failures are included, and LeRobot's trainer imitates them too.": self.failure_count,
            "{} failures are left out; --failures includes them.": self.omitted_failure_count,
            "{} evaluation episodes are left out; --evaluations includes them.": self.omitted_evaluation_count,
        }
        return [template.format(count) for template, count in counts.items() if count]


def select_episodes(
    workspace: Workspace,
    task_digest: str | None,
    purpose: EpisodePurpose | None,
    include_failures: bool,
    include_evaluations: bool,
) -> ExportSelection:
    """Select this robot's labeled episodes that pass the filters. Raise `EtudeError` if none does.

    LeRobot's trainer imitates every episode, so failures and evaluations are selected only on request.
    An episode with a damaged journal or video is skipped with a warning.
    """
    candidates = [
        summary
        for summary in workspace.episodes.list_summaries()
        if summary.is_labeled and summary.step_count and summary.start.purpose != "reset"
        if workspace.is_own_robot_episode(summary)
        if task_digest in (None, *(instruction.task_digest for instruction in summary.instructions))
        if purpose in (None, summary.start.purpose)
    ]
    include_evaluations |= purpose == "evaluation"
    eligible = [summary for summary in candidates if include_evaluations or summary.start.purpose != "evaluation"]
    requested = [summary for summary in eligible if include_failures or summary.outcome == "success"]
    selected = workspace.episodes.select_intact(requested)
    selection = ExportSelection(
        names=[summary.episode for summary in selected],
        failure_count=sum(summary.outcome == "failure" for summary in selected),
        omitted_failure_count=len(eligible) - len(requested),
        omitted_evaluation_count=len(candidates) - len(eligible),
    )
    if requested and not selected:
        raise EtudeError(f"Every selected episode of {workspace.root} is damaged, so nothing was exported.")
    if not selected:
        message = f"{workspace.root} has no such labelled episode; `etude episodes` lists what it has."
        raise EtudeError(" ".join([message, *selection.notes]))
    return selection


def _require_same_embodiment(first: Episode, other: Episode) -> None:
    expected = first.header.spec
    actual = other.header.spec
    if actual.embodiment_key != expected.embodiment_key:
        differences = actual.describe_differences(expected)
        differences = differences or f"chunk_ticks={actual.chunk_ticks}, expected {expected.chunk_ticks}"
        raise EtudeError(
            f"Episode {other.header.episode} is of another robot than {first.header.episode} ({differences}), "
            "and a dataset holds one robot; narrow the export, or label one discarded."
        )


def export_dataset(
    workspace: Workspace,
    names: list[str],
    destination: Path,
    width: int | None,
    progress_function: ProgressFunction | None,
) -> int:
    """Write the episodes `names` to `destination` atomically, and return the frame count.

    Frames are scaled to `width` px unless it is None. `progress_function` adds the column `next.progress`.
    """
    first = workspace.episodes.load(names[0])
    robot_type = get_robot_type(workspace, first.header.spec)
    try:
        with stage_export(destination) as root:
            writer = LeRobotWriter(root, first.header.spec, robot_type, width, progress_function)
            for episode in map(workspace.episodes.load, names):
                _require_same_embodiment(first, episode)
                writer.add_episode(episode)
            writer.write_metadata()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EtudeError(
            f"{destination} cannot be written ({os.strerror(error.errno)}), so nothing was exported; "
            "free some space, or pass a smaller --width."
        ) from error
    return writer.frame_count
