"""The RealSense and OpenCV frame sources, and reconnection by `CameraStream`."""

import contextlib
import time

import numpy as np
import pyrealsense2 as rs
import pytest

from etude_core.config.rig_config import CameraSettings
from etude_core.errors import EtudeError
from etude_core.storage.video import VideoWriter
from etude_robot.cameras import opencv, realsense
from etude_robot.cameras.stream import CameraStream
from tests.support.cli_driver import wait_until

SETTINGS = CameraSettings(kind="realsense", source="123", width=64, height=48)


class SoftwareCamera:
    """A software device of the real SDK. It is created directly, so no bus or network is searched."""

    def __init__(self):
        self.device = rs.software_device()
        self.sensor = self.device.add_sensor("Color")
        stream = rs.video_stream()
        stream.type = rs.stream.color
        stream.fmt = rs.format.rgb8
        stream.index = 0
        stream.uid = 1
        stream.width = 64
        stream.height = 48
        stream.fps = 30
        stream.bpp = 3
        self.profile = self.sensor.add_video_stream(stream, True).as_video_stream_profile()
        self.frame_count = 0

    def emit_frame(self, red, age_s=0.0):
        frame = rs.software_video_frame()
        self.frame_count = self.frame_count + 1
        frame.pixels = np.full((48, 64, 3), [red, self.frame_count % 256, 0], np.uint8)
        frame.bpp = 3
        frame.stride = 192
        frame.profile = self.profile
        frame.frame_number = self.frame_count
        frame.timestamp = 1000 * (time.time() - age_s)
        frame.domain = rs.timestamp_domain.global_time
        self.sensor.on_video_frame(frame)


@pytest.mark.e2e
def test_realsense_reports_capture_time_and_disconnect_and_reconnects():
    connected_cameras = [SoftwareCamera()]

    def find_device():
        if not connected_cameras:
            raise EtudeError("is not connected")
        return connected_cameras[0].device

    def receives_frame(red):
        connected_cameras[0].emit_frame(red, age_s=0.5)
        return stream.latest_frame and stream.latest_frame.image[0, 0, 0] == red and not stream.fault

    with contextlib.closing(
        CameraStream(
            name="top", settings=SETTINGS, source=lambda: realsense.stream_frames(find_device, SETTINGS), latency_s=0.2
        )
    ) as stream:
        wait_until(lambda: receives_frame(10))
        assert 0.7 <= time.monotonic() - stream.latest_frame.time < 1.0
        disconnected_camera = connected_cameras.pop()
        wait_until(lambda: stream.fault == "Camera top is not connected.")
        connected_cameras.append(SoftwareCamera())
        wait_until(lambda: receives_frame(20))
    assert disconnected_camera.frame_count


def test_unsupported_realsense_mode_is_reported():
    camera = SoftwareCamera()
    with pytest.raises(EtudeError, match="no colour mode of 640x480"):
        next(realsense.stream_frames(lambda: camera.device, CameraSettings("realsense", "123")))


@pytest.mark.e2e
def test_opencv_yields_rgb_and_reopens_a_retargeted_symlink(tmp_path):
    def connect_video(name, color, width=64):
        video = VideoWriter(path=tmp_path / name, width=width, height=48, rate_hz=30)
        for tick in range(5):
            video.add_frame(np.full((48, width, 3), color, np.uint8) + 4 * tick, tick)
        video.close()
        (tmp_path / "stable").unlink(missing_ok=True)
        (tmp_path / "stable").symlink_to(name)

    with contextlib.closing(
        CameraStream("side", SETTINGS, lambda: opencv.stream_frames(tmp_path / "stable", SETTINGS))
    ) as stream:
        with pytest.raises(EtudeError, match="Camera side is not at"):
            stream.wait_for_frame()
        for name, channel in (("video0", 0), ("video2", 2)):
            connect_video(name, 200 * np.eye(3)[channel])
            wait_until(
                lambda channel=channel: stream.latest_frame and stream.latest_frame.image[0, 0].argmax() == channel
            )
        connect_video("video4", [0, 0, 0], width=96)
        wait_until(lambda: "gives 96x48" in (stream.fault or ""))
