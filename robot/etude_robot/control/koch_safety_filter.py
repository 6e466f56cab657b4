"""The safety filter of Koch arms: clearance from the table and between two arms."""

import itertools
from dataclasses import dataclass

import numpy as np

from etude_core.schema.robot_spec import KochClearance
from etude_robot.drivers.koch.kinematics import compute_clearance_margins

_JOINT_SUBSET_MASKS = np.array(list(itertools.product((True, False), repeat=6)))  # every subset of one arm's joints


@dataclass(frozen=True)
class KochSafetyFilter:
    """Enforces the limits of `clearance`. It is stateless, so that a journal replays exactly."""

    clearance: KochClearance

    def clamp_to_clearance(self, action: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """Return the nearest safe action [joints], in which each joint either moves as requested or stays.

        An arm therefore slides along a limit. An arm that already violates a limit may not increase the violation.
        """
        previous_margins, margins = compute_clearance_margins(self.clearance, np.array([previous_action, action]))
        min_margins = np.minimum(previous_margins, 0)
        if (margins >= min_margins).all():
            return action
        safe_action = previous_action
        for first_joint in range(0, len(action), 6):  # one arm at a time, against the other's latest safe pose
            joints = slice(first_joint, first_joint + 6)
            candidates = np.tile(safe_action, (len(_JOINT_SUBSET_MASKS), 1))
            candidates[:, joints] = np.where(_JOINT_SUBSET_MASKS, action[joints], previous_action[joints])
            is_safe = (compute_clearance_margins(self.clearance, candidates) >= min_margins).all(1)
            is_safe[-1] = True  # the empty subset moves nothing, so only a rounding error could reject it
            safe_action = candidates[is_safe][np.square(candidates[is_safe] - action).sum(1).argmin()]
        return safe_action
