"""A ring buffer of timestamped samples with linear interpolation."""

from collections import deque

import numpy as np


class InterpolationBuffer:
    """Holds the latest `capacity` samples of a vector. One thread may add samples while others read."""

    def __init__(self, capacity: int = 128) -> None:
        self._samples: deque[tuple[float, np.ndarray]] = deque(maxlen=capacity)

    def __bool__(self) -> bool:
        return bool(self._samples)

    def add_sample(self, time: float, value: np.ndarray) -> None:
        """Append `value` at `time` in seconds, which must not precede the previous sample's."""
        self._samples.append((time, value))

    @property
    def latest_sample(self) -> tuple[float, np.ndarray]:
        """The time in seconds and the value of the latest sample."""
        return self._samples[-1]

    def interpolate_at(self, time: float) -> np.ndarray:
        """Return the value at `time` in seconds: linear between samples, and the nearest sample outside their range."""
        samples = self._samples.copy()
        later_time, later_value = samples.pop()
        while samples and later_time > time:
            earlier_time, earlier_value = samples.pop()
            if earlier_time <= time:
                return earlier_value + (later_value - earlier_value) * (time - earlier_time) / (
                    later_time - earlier_time
                )
            later_time = earlier_time
            later_value = earlier_value
        return later_value
