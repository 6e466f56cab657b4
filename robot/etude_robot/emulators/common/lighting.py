"""Samples an episode's lighting, camera exposure and sensor noise level from a named range."""

import math
from dataclasses import dataclass

import numpy as np

MAX_EXPOSURE_ERROR = 0.05  # of each camera, as a fraction of the brightness
_RANDOM_STREAM = 1  # makes the lighting independent of the layout that has the same seed


@dataclass(frozen=True)
class LightingRange:
    """The lower and upper bound of each parameter. Deviations are fractions, and take either sign."""

    gain_deviation: tuple[float, float]  # of a camera's brightness, including its exposure error
    tint_deviation: tuple[float, float]  # of the color channel that deviates most
    zenith_angle_deg: tuple[float, float]  # of the directional light
    noise_std: tuple[float, float]  # in gray levels


LIGHTING_RANGES = {
    "training": LightingRange(
        gain_deviation=(0, 0.2), tint_deviation=(0, 0.05), zenith_angle_deg=(0, 35), noise_std=(0.5, 2)
    ),
    "other": LightingRange(
        gain_deviation=(0.25, 0.35), tint_deviation=(0.1, 0.1), zenith_angle_deg=(35, 45), noise_std=(2, 3)
    ),
    "constant": LightingRange(gain_deviation=(0, 0), tint_deviation=(0, 0), zenith_angle_deg=(0, 0), noise_std=(1, 1)),
}


@dataclass(frozen=True, eq=False)
class Lighting:
    direction: np.ndarray  # [3], the unit vector along which the light travels
    channel_gains: np.ndarray  # [camera, 3], RGB
    noise_std: float  # in gray levels


def sample_lighting(range_name: str, seed: int, camera_count: int) -> Lighting:
    """Sample the lighting of episode `seed` from `LIGHTING_RANGES[range_name]`."""
    bounds = LIGHTING_RANGES[range_name]
    rng = np.random.default_rng([seed, _RANDOM_STREAM])
    zenith = math.radians(rng.uniform(*bounds.zenith_angle_deg))
    azimuth = rng.uniform(0, math.tau)
    direction = [math.sin(zenith) * math.cos(azimuth), math.sin(zenith) * math.sin(azimuth), -math.cos(zenith)]
    tint = rng.normal(size=3)
    tint -= tint.mean()
    tint *= rng.uniform(*bounds.tint_deviation) / np.abs(tint).max()
    noise_std = rng.uniform(*bounds.noise_std)
    sign = rng.choice((-1, 1))
    light_deviation = rng.uniform(*bounds.gain_deviation)
    exposure_errors = rng.uniform(-MAX_EXPOSURE_ERROR, MAX_EXPOSURE_ERROR, camera_count)
    gains = 1 + sign * np.clip(light_deviation + exposure_errors, *bounds.gain_deviation)
    return Lighting(direction=np.array(direction), channel_gains=np.outer(gains, 1 + tint), noise_std=noise_std)
