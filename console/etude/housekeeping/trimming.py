"""Trims an episode into a new one, and moves the original to the trash.

The copy has a new name because caches, replay and model names all identify an episode's content by its name.
"""

import itertools
import shutil
from pathlib import Path

from msgspec.structs import replace

from etude.housekeeping.trash import delete_episodes, get_untrimmed_name
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.episode_store import Episode, EpisodeStore, EpisodeWriter
from etude_core.storage.workspace import Workspace


def _select_tick_range(episode: Episode, start_s: float, end_s: float) -> range:
    """Return the indices of the ticks from `start_s` to `end_s` of motion, widened to observed ticks."""
    rate_hz = episode.header.spec.rate_hz
    steps = {index: tick.step for index, tick in enumerate(episode.ticks) if tick.observed}
    duration_s = max(steps.values(), default=0) / rate_hz
    if not 0 <= start_s < min(end_s, duration_s):
        raise EtudeError(
            f"--trim has START={start_s:g} and END={end_s:g}; "
            f"START must be at least 0, and below END and the episode's {duration_s:.1f} s."
        )
    first = max((index for index, step in steps.items() if step / rate_hz <= start_s), default=min(steps))
    last = min((index for index, step in steps.items() if step / rate_hz >= end_s), default=max(steps))
    if (first, last) == (min(steps), max(steps)) or first >= last:
        raise EtudeError(f"--trim from {start_s:g} s to {end_s:g} s removes no decision of this episode.")
    return range(first, last + 1)


def _write_trimmed_copy(episode: Episode, indices: range, name: str, directory: Path) -> EpisodeSummary:
    """Write the ticks at `indices` as the episode `name`. Its steps start at 0, and its last tick has no action."""
    writer = EpisodeWriter(directory, replace(episode.header, episode=name))
    videos = {camera.name: episode.iter_images(camera.name) for camera in episode.header.spec.cameras}
    first_step = episode.ticks[indices[0]].step
    for index, tick in enumerate(episode.ticks[: indices.stop]):
        images = {camera: next(videos[camera])[1] for camera in tick.frame_times}
        if index in indices:
            inputs = replace(tick.inputs, scheduled_chunks=())  # which are scheduled by the original steps
            motion = None if index == indices[-1] else tick.motion
            writer.add_tick(replace(tick, inputs=inputs, step=tick.step - first_step, motion=motion), images)
    motions = [tick.motion for tick in episode.ticks[indices[0] : indices[-1]] if tick.motion]
    operator_steps = sum(motion.source == "operator" for motion in motions)
    summary = replace(
        episode.summary,
        episode=name,
        step_count=len(motions),
        duration_s=len(motions) / episode.header.spec.rate_hz,
        operator_steps=min(operator_steps, episode.summary.operator_steps),
    )
    writer.finalize_episode(summary)
    return summary


def trim_episode(workspace: Workspace, name: str, start_s: float, end_s: float) -> EpisodeSummary:
    """Replace episode `name` with its part from `start_s` to `end_s`. The caller must hold the workspace lock."""
    episode = workspace.episodes.load(name)
    if episode.summary.start.purpose == "evaluation":
        raise EtudeError(f"Episode {name} is an evaluation, and trimming it could change the result.")
    indices = _select_tick_range(episode, start_s, end_s)
    candidates = (f"{get_untrimmed_name(name)}.trim{number}" for number in itertools.count(1))
    stores = (workspace.episodes, workspace.trash)
    new_name = next(one for one in candidates if not any(store.get_directory(one).exists() for store in stores))
    staging = EpisodeStore(workspace.episodes.root / ".trim.partial")
    shutil.rmtree(staging.root, ignore_errors=True)  # left by an interrupted trim
    try:
        summary = _write_trimmed_copy(episode, indices, new_name, staging.get_directory(new_name))
        delete_episodes(workspace, [name])
        staging.move_episode(new_name, workspace.episodes)
    finally:
        shutil.rmtree(staging.root, ignore_errors=True)
    return summary
