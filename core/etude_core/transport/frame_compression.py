"""Resizes and compresses camera frames for the network."""

import cv2
import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import CameraSpec

JPEG_QUALITY = 90


def resize_to_square(image: np.ndarray, size_px: int) -> np.ndarray:
    """Resize `image` [height, width, ...] to [size_px, size_px, ...].

    This is also the encoder's first step, so a frame gives the same features whether or not it was resized for
    transport.
    """
    return cv2.resize(image, (size_px, size_px), interpolation=cv2.INTER_AREA)


def compress_frame(image: np.ndarray, size_px: int | None, lossy: bool) -> np.ndarray:
    """Compress `image`, RGB uint8 [height, width, 3], after resizing it to `size_px` if that is given.

    Return JPEG bytes as uint8 [bytes] if `lossy` or if `size_px` is None, and otherwise uint8 [size_px, size_px, 3].
    """
    image = resize_to_square(image, size_px) if size_px else image
    if size_px and not lossy:
        return image
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))[1]


def decompress_frame(compressed: np.ndarray, camera: CameraSpec, size_px: int | None) -> np.ndarray:
    """Invert `compress_frame`. Raise `EtudeError` unless the result has the shape of `camera` or of `size_px`."""
    is_jpeg = compressed.ndim == 1 and compressed.size and compressed.dtype == np.uint8
    image = cv2.imdecode(compressed, cv2.IMREAD_COLOR_RGB) if is_jpeg else compressed
    expected_shapes = (camera.height, camera.width, 3), (size_px, size_px, 3)
    if image is None or image.dtype != np.uint8 or image.shape not in expected_shapes:
        actual = "an invalid JPEG" if image is None else f"{image.dtype} {image.shape}"
        raise EtudeError(f"The image from {camera.name} is {actual}; the robot declares uint8 {expected_shapes[0]}.")
    return image
