"""Temporally correlated exploration noise.

Independent noise at each decision would shake the arm without displacing it.
"""

import numpy as np

NOISE_CORRELATION = 0.7  # between consecutive decisions


class CorrelatedNoise:
    """An AR(1) process whose marginal distribution is standard normal on each axis."""

    def __init__(self, axis_count: int, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._noise = self._rng.standard_normal(axis_count)

    def sample(self) -> np.ndarray:
        """Advance the process by one decision and return its value, float32 [axis_count]."""
        innovation = self._rng.standard_normal(len(self._noise))
        self._noise = NOISE_CORRELATION * self._noise + (1 - NOISE_CORRELATION**2) ** 0.5 * innovation
        return self._noise.astype(np.float32)


def sample_noise_scale(seed: int) -> float:
    """Sample one episode's exploration noise multiplier, uniformly from [0.1, 1.5).

    A low multiplier exploits the current policy, and a high one explores alternatives.
    """
    return float(np.random.default_rng([seed, 2]).uniform(0.1, 1.5))
