"""Teleoperation of the simulated arm by keys."""

import numpy as np

from etude_robot.control.clocks import Clock

KEY_PRESS_DURATION_S = 0.15  # a terminal reports no key release, but repeats a held key within this time
JOG_SPEED_FRACTION = 0.7  # of the arm's speed limit


class KeyboardJog:
    """A `Teleoperator` for a delta action space whose last axis is the grip."""

    def __init__(self, axes: tuple[str, ...], clock: Clock) -> None:
        self._axes = axes
        self._clock = clock
        self._action = np.zeros(len(axes))
        self._expiry_times = np.zeros(len(axes))

    def jog_axis(self, axis: str, direction: int) -> None:
        """Move along `axis` in `direction`, 1 or -1, for `KEY_PRESS_DURATION_S`. An unknown axis is ignored."""
        if axis in self._axes:
            index = self._axes.index(axis)
            # The grip stays as it was last set.
            self._action[index] = direction * (1 if axis == "grip" else JOG_SPEED_FRACTION)
            self._expiry_times[index] = np.inf if axis == "grip" else self._clock.now() + KEY_PRESS_DURATION_S

    def get_action(self) -> np.ndarray:
        """Return the action [action_dim], in [-1, 1]."""
        return np.where(self._clock.now() < self._expiry_times, self._action, 0.0)

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Adopt the grip of `action`, so that a takeover does not release an object."""
        if action is not None:
            self._action[-1] = action[-1]
            self._expiry_times[-1] = np.inf
