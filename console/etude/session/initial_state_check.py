"""Checks whether the cameras show a scene that an episode may start from."""

from collections import defaultdict
from collections.abc import Mapping

import cv2
import numpy as np

THUMBNAIL_SIZE_PX = (80, 60)
BRIGHTNESS_TOLERANCE_FRACTION = 0.1  # of the channel's mean over the image
MAX_SHADING_RATIO = 1.5  # by which the light's direction may change a surface's brightness
CHROMATICITY_TOLERANCE = 0.15  # of a channel, divided by the pixel's brightness
CHROMATICITY_OFFSET = 0.3  # added to that brightness, so that noise in dark pixels has little effect
MAX_OUTLIER_PIXELS = 6  # of a thumbnail; an object about a thirtieth of the image's width
SATURATION_LEVEL = 250


def _compute_color_bounds(image: np.ndarray) -> np.ndarray:
    """Return the lower and upper bounds [2, height, width, 6] of each thumbnail pixel's RGB and chromaticity.

    `image` is uint8 RGB. Each channel is divided by its mean, which cancels the light's gain and tint. Shading changes
    a pixel's brightness but not its chromaticity. A saturated pixel has a lower bound on its RGB and no other bound.
    """
    rgb = cv2.resize(image, THUMBNAIL_SIZE_PX, interpolation=cv2.INTER_AREA).astype(np.float32)
    rgb /= rgb.mean((0, 1)) + 1
    brightness = rgb.mean(2, keepdims=True)
    chromaticity = (rgb - brightness) / (brightness + CHROMATICITY_OFFSET)
    saturation_mask = (image.max(2) >= SATURATION_LEVEL).astype(np.float32)
    is_saturated = cv2.resize(saturation_mask, THUMBNAIL_SIZE_PX, interpolation=cv2.INTER_AREA) > 0
    low = np.dstack([rgb, chromaticity])
    high = np.dstack([MAX_SHADING_RATIO * rgb + BRIGHTNESS_TOLERANCE_FRACTION, chromaticity + CHROMATICITY_TOLERANCE])
    low[is_saturated, 3:] = -np.inf
    high[is_saturated] = np.inf
    return np.stack([low, high])


class InitialStateCheck:
    """Each pixel must lie within the range of colors that it and its neighbors have in the reference images."""

    def __init__(self) -> None:
        self._reference_bounds: dict[str, list[np.ndarray]] = defaultdict(list)

    def add_reference_images(self, images: Mapping[str, np.ndarray]) -> None:
        """Add one valid initial state. `images` holds a uint8 [height, width, 3] image by camera name."""
        for camera, image in images.items():
            self._reference_bounds[camera].append(_compute_color_bounds(image))

    def find_mismatched_camera(self, images: Mapping[str, np.ndarray]) -> str | None:
        """Return the first camera whose image differs from its references, or that has none."""
        kernel = np.ones((3, 3), np.uint8)
        for camera, image in images.items():
            if not (references := self._reference_bounds[camera]):
                return camera
            reference_low = cv2.erode(np.min(references, 0)[0], kernel)
            reference_high = cv2.dilate(np.max(references, 0)[1], kernel)
            low, high = _compute_color_bounds(image)
            if ((high < reference_low) | (low > reference_high)).any(2).sum() > MAX_OUTLIER_PIXELS:
                return camera
        return None
