"""An episode's journal, resampled at the policy's decisions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from etude_core.schema.episode_records import Tick
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.episode_store import Episode

PHASE_COUNT = 3  # trajectories that one demonstration yields, each a fraction of a chunk later than the last


def select_phase_ticks(episode: Episode, chunk_ticks: int) -> list[list[Tick]]:
    """Return up to `PHASE_COUNT` sequences of ticks that are `chunk_ticks` apart. Each ends in the last observed tick.

    An episode that does not have frames at every tick yields its observed ticks alone.
    """
    motion_ticks = [tick for tick in episode.ticks if tick.motion]
    last_tick = episode.observed_ticks[-1]
    if any(len(tick.frame_times) < len(episode.header.spec.cameras) for tick in motion_ticks):
        return [episode.observed_ticks]
    offsets = sorted({phase * chunk_ticks // PHASE_COUNT for phase in range(PHASE_COUNT)})
    return [[*motion_ticks[offset : last_tick.step : chunk_ticks], last_tick] for offset in offsets]


def _get_frame_states(episode: Episode, ticks: Sequence[Tick]) -> np.ndarray:
    """Return the state [tick, state_dim] at the capture time of each tick's frames."""
    states = np.array([tick.observed_state for tick in ticks])
    if indices := [index for index, tick in enumerate(ticks) if not tick.observed]:
        state_times = [tick.inputs.state_time for tick in episode.ticks]
        frame_times = [np.mean([*ticks[index].frame_times.values()]) for index in indices]
        columns = np.array([tick.inputs.state for tick in episode.ticks]).T
        states[indices] = np.column_stack([np.interp(frame_times, state_times, column) for column in columns])
    return states


@dataclass(frozen=True)
class Trajectory:
    """n decisions, and the n + 1 observations around them."""

    observation_indices: list[int]  # [n + 1], into the ticks that it was made from
    states: np.ndarray  # [n + 1, state_dim]
    poses: np.ndarray  # [n + 1, action_dim]: already committed when each decision took effect
    velocities: np.ndarray  # [n, action_dim]: of the actions that were sent, after interventions and limits
    durations: np.ndarray  # [n], in chunks
    is_intervention: np.ndarray  # [n]
    success: bool

    @classmethod
    def from_episode(
        cls, episode: Episode, robot: RobotSpec | None = None, ticks: Sequence[Tick] | None = None
    ) -> Self | None:
        """Resample `episode` at `ticks`, by default its observed ones. Return None if no decision took effect.

        Velocities and durations are in the units of `robot`, by default the episode's own.
        """
        robot = robot or episode.header.spec
        ticks = episode.observed_ticks if ticks is None else ticks
        action_space = robot.action_space
        sent_actions = episode.sent_actions
        lead_ticks = episode.header.spec.lead_ticks
        # A decision that never took effect is merged into the one before it.
        indices = [
            index
            for index, (tick, next_tick) in enumerate(itertools.pairwise(ticks))
            if tick.step + lead_ticks < len(sent_actions) and tick.step < next_tick.step
        ]
        if not indices:
            return None
        indices.append(len(ticks) - 1)
        steps = [ticks[index].step for index in indices]
        states = _get_frame_states(episode, [ticks[index] for index in indices])
        poses = [
            action_space.predict_pose(state, sent_actions[step : step + lead_ticks])
            for state, step in zip(states, steps, strict=True)
        ]
        spans = [slice(start + lead_ticks, stop + lead_ticks) for start, stop in itertools.pairwise(steps)]
        velocities = [
            action_space.compute_mean_velocity(sent_actions[span], pose)
            for span, pose in zip(spans, poses, strict=False)
        ]
        is_operator = np.array([tick.motion.source == "operator" for tick in episode.ticks if tick.motion])
        is_practice = episode.summary.start.purpose == "practice"
        return cls(
            observation_indices=indices,
            states=states,
            poses=np.array(poses),
            velocities=np.array(velocities),
            durations=np.diff(steps) / robot.chunk_ticks,
            is_intervention=np.array([is_practice and is_operator[span].mean() > 0.5 for span in spans]),
            success=episode.summary.outcome == "success",
        )


def compute_chunk_residuals(episode: Episode, robot: RobotSpec, steps: Sequence[int], poses: np.ndarray) -> np.ndarray:
    """Return each tick's velocity minus the mean of its chunk, [decision, chunk_ticks x action_dim].

    The decisions are at `steps`, and their chunks start from `poses` [decision, action_dim].
    """
    sent_actions = episode.sent_actions
    residuals = np.zeros((len(steps), robot.chunk_ticks, sent_actions.shape[1]))
    for chunk_residuals, step, pose in zip(residuals, steps, poses, strict=True):
        actions = sent_actions[step + episode.header.spec.lead_ticks :][: robot.chunk_ticks]
        compute_velocity = robot.action_space.compute_mean_velocity
        velocities = np.array([*map(compute_velocity, actions[:, None], [pose, *actions], strict=False)])
        chunk_residuals[: len(velocities)] = velocities - velocities.mean(0)
    return residuals.reshape(len(residuals), -1)
