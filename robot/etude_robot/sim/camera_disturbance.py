"""Disturbances of simulated camera frames, for evaluating a policy's robustness."""

import cv2
import numpy as np

from etude_core.schema.episode_records import SceneSeed

LIGHT_GAINS = (0.7, 1.3)  # consecutive seeds alternate between them
MAX_TINT = 0.1  # the maximum relative change of each color channel
SENSOR_NOISE_STD = 3.0  # gray levels
CAMERA_SHIFT_FRACTION = 0.02  # of the image's side


class CameraDisturbance:
    """Applies `scene_seed.disturbance` to the frames of one episode. The seed determines every random value."""

    def __init__(self, scene_seed: SceneSeed) -> None:
        self._disturbance = scene_seed.disturbance
        self._rng = np.random.default_rng(scene_seed.seed)
        gain = LIGHT_GAINS[scene_seed.seed % len(LIGHT_GAINS)]
        self._channel_gains = gain * (1 + self._rng.uniform(-MAX_TINT, MAX_TINT, 3))
        self._shift_angles_rad: dict[str, float] = {}
        self._first_images: dict[str, np.ndarray] = {}

    def disturb_image(self, camera: str, image: np.ndarray) -> np.ndarray:
        """Return the disturbed version of `camera`'s next `image`. Both are uint8 [height, width, 3]."""
        match self._disturbance:
            case "light":
                noise = self._rng.normal(0, SENSOR_NOISE_STD, image.shape)
                return (image * self._channel_gains + noise).round().clip(0, 255).astype(np.uint8)
            case "camera_shift":
                angle_rad = self._shift_angles_rad.setdefault(camera, self._rng.uniform(0, 2 * np.pi))
                return _shift_image(image, angle_rad)
            case "frozen_camera":
                return self._first_images.setdefault(camera, image)
        return image


def _shift_image(image: np.ndarray, angle_rad: float) -> np.ndarray:
    """Translate `image` in the direction `angle_rad`, and fill the border with its edge pixels."""
    height, width = image.shape[:2]
    shift_x_px = CAMERA_SHIFT_FRACTION * width * np.cos(angle_rad)
    shift_y_px = CAMERA_SHIFT_FRACTION * height * np.sin(angle_rad)
    transform = np.array([[1, 0, shift_x_px], [0, 1, shift_y_px]])
    return cv2.warpAffine(image, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
