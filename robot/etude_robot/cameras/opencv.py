"""USB cameras through OpenCV."""

import time
from collections.abc import Iterator
from pathlib import Path

import cv2

from etude_core.config.rig_config import CameraSettings
from etude_core.errors import EtudeError
from etude_robot.interfaces import Frame


def stream_frames(path: Path, settings: CameraSettings) -> Iterator[Frame]:
    """Yield the frames of the device at `path`. Raises `EtudeError` when it stops delivering them."""
    if not path.exists():
        raise EtudeError(f"is not at {path}; plug it in, and see /dev/v4l/by-path for its stable name")
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_V4L2 if path.is_char_device() else cv2.CAP_ANY)
    try:
        # Set MJPG first: two uncompressed streams exceed the bandwidth of one USB 2 controller.
        capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, settings.width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, settings.height)
        capture.set(cv2.CAP_PROP_FPS, settings.fps)
        while capture.grab():
            now = time.monotonic()
            capture_time = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            is_decoded, image = capture.retrieve()
            if is_decoded:
                # V4L2 timestamps are on the monotonic clock. For any other clock, use the arrival time.
                yield Frame(
                    cv2.cvtColor(image, cv2.COLOR_BGR2RGB), capture_time if 0 <= now - capture_time < 1 else now
                )
        raise EtudeError("is unplugged, or in use by another program")
    finally:
        capture.release()
