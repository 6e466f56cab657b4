"""The colour stream of an Intel RealSense camera."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyrealsense2 as rs

from etude_core.config.rig_config import CameraSettings
from etude_core.errors import EtudeError
from etude_robot.interfaces import Frame


def find_device(serial: str) -> Any:
    """Return the USB device with `serial`. DDS is disabled, since the SDK would otherwise search the network."""
    devices = {device.get_info(rs.camera_info.serial_number): device for device in rs.context({"dds": False}).devices}
    if serial not in devices:
        raise EtudeError(f"with serial {serial} is not connected; connected: {', '.join(devices) or 'none'}")
    return devices[serial]


def _find_color_stream(device: Any, settings: CameraSettings) -> tuple[Any, Any]:
    for sensor in device.query_sensors():
        for profile in sensor.get_stream_profiles():
            if (profile.stream_type(), profile.format(), profile.fps()) == (
                rs.stream.color,
                rs.format.rgb8,
                settings.fps,
            ):
                video = profile.as_video_stream_profile()
                if (video.width(), video.height()) == (settings.width, settings.height):
                    return sensor, profile
    raise EtudeError(f"has no colour mode of {settings.width}x{settings.height} at {settings.fps} fps")


def stream_frames(get_device: Callable[[], Any], settings: CameraSettings) -> Iterator[Frame | None]:
    """Yield the color frames of the device that `get_device` returns, or None after 100 ms without one."""
    sensor, profile = _find_color_stream(get_device(), settings)
    frame_queue = rs.frame_queue(1)
    sensor.open(profile)
    try:
        sensor.start(frame_queue)
        while True:
            has_frame, frame = frame_queue.try_wait_for_frame(100)
            if not has_frame:
                yield None
                continue
            # Every domain but the camera's own clock is the host's wall clock, in milliseconds.
            on_host_clock = frame.frame_timestamp_domain != rs.timestamp_domain.hardware_clock
            age_s = time.time() - frame.timestamp / 1000 if on_host_clock else 0
            capture_time = time.monotonic() - (age_s if 0 <= age_s < 1 else 0)
            yield Frame(np.array(frame.get_data()), capture_time)  # a copy, since the SDK's pool is small
    finally:
        for release in (sensor.stop, sensor.close):
            with contextlib.suppress(RuntimeError):  # an unplugged sensor is already closed
                release()
