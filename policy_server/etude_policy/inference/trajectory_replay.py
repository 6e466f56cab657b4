"""Trajectory replay: the arm repeats a rare success, shifted to the present layout.

A first success is mostly chance, and too little data for a network. Replaying it yields more.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from etude_core.schema.robot_spec import Vector
from etude_policy.models.observation_encoder import RECOVERY_GAIN

EXTRAPOLATION_DECISIONS = 2  # for which the last velocity continues, since a success ends the episode early


class ReferenceTrajectory(Struct, frozen=True):
    """A successful episode, at the rate of decisions."""

    start: Vector  # the kernel features of its first observation
    poses: tuple[Vector, ...]  # minus its scene's pose offset
    velocities: tuple[Vector, ...]

    def compute_velocity(
        self, decision_index: int, pose: np.ndarray, max_chunk_displacement: np.ndarray
    ) -> np.ndarray | None:
        """Return the velocity [action_dim] that tracks the trajectory from `pose`, or None after its end."""
        if decision_index >= len(self.velocities) + EXTRAPOLATION_DECISIONS:
            return None
        if decision_index >= len(self.velocities):
            return np.array(self.velocities[-1])
        error = (self.poses[decision_index] - pose) / np.where(
            max_chunk_displacement > 0, max_chunk_displacement, np.inf
        )
        return np.array(self.velocities[decision_index]) + RECOVERY_GAIN * error


def select_reference_trajectory(
    trajectories: Sequence[ReferenceTrajectory], probability: float, start_features: np.ndarray, seed: int
) -> ReferenceTrajectory | None:
    """With `probability`, return the trajectory whose start is nearest to `start_features`."""
    if not trajectories or np.random.default_rng([seed, 3]).random() >= probability:
        return None
    return min(trajectories, key=lambda trajectory: float(np.square(trajectory.start - start_features).sum()))
