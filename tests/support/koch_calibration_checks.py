"""Runs `etude calibrate` on the Koch emulator and measures its errors against the emulator's ground truth."""

import time

import numpy as np

from etude_core.storage.calibration_store import CameraModel, Latency
from etude_core.storage.workspace import Workspace
from tests.support.cli_driver import CliDriver, EmulatorProcess

# x, y and z in mm, and two tilts in degrees.
BOARD_POSES = [
    f"{x} {y} {z} {tilt_x} {tilt_y}"
    for x, y, z in ((150, 0, 200), (190, 70, 160), (190, -70, 160), (110, 70, 190), (110, -70, 190))
    for tilt_x, tilt_y in ((25, 0), (-25, 0), (0, 25), (0, -25))
]
# The top camera's true pose [3, 4] in the rig frame, in m, with OpenCV's axes.
TOP_CAMERA_POSE = np.array([[0, -1, 0, 0.14], [-1, 0, 0, 0], [0, 0, -1, 0.55]])
CAMERA_LATENCY_MS = 70
ACTUATION_LATENCY_MS = 45


def measure_camera_pose_errors(workspace: Workspace, rig: EmulatorProcess) -> dict[str, float]:
    """Calibrate the top camera, and return its position and angle errors by row name."""
    with CliDriver(workspace.root, "calibrate", "camera", "top") as operator:
        operator.wait_for_event("prompt", "show it the board")
        for pose in BOARD_POSES:
            rig(f"board {pose}")
            time.sleep(0.3)
        operator.press_key("\n")
        rig("board 200 0 1.2")  # just above the pad that is painted on the table
        operator.confirm_prompt("lay the board flat")
        operator.wait_for_event("result")
    model = workspace.calibration_store.read("camera.top", CameraModel)
    assert model
    estimated_pose = np.array(model.camera_in_rig)[:3]
    cosine = (np.trace(estimated_pose[:, :3].T @ TOP_CAMERA_POSE[:, :3]) - 1) / 2
    return {
        "camera_position_error_mm": 1000 * float(np.linalg.norm(estimated_pose[:, 3] - TOP_CAMERA_POSE[:, 3])),
        "camera_angle_error_degrees": float(np.degrees(np.arccos(min(1, cosine)))),
    }


def measure_latency_errors(workspace: Workspace, rig: EmulatorProcess) -> dict[str, float]:
    """Calibrate with injected latencies, and return the errors in ms by row name.

    The servos have their own lag, so the actuation latency is the difference from a calibration with none injected.
    """
    latencies = []
    for camera_ms, actuation_ms in ((0, 0), (CAMERA_LATENCY_MS, ACTUATION_LATENCY_MS)):
        rig(f"latency camera {camera_ms}")
        rig(f"latency actuation {actuation_ms}")
        with CliDriver(workspace.root, "calibrate", "latency") as operator:
            operator.confirm_prompt("oscillate")
            operator.wait_for_event("result")
        latencies.append(workspace.calibration_store.read("latency", Latency) or Latency())
    baseline, delayed = latencies
    return {
        "camera_latency_error_ms": max(abs(1000 * delay_s - CAMERA_LATENCY_MS) for delay_s in delayed.cameras.values()),
        "actuation_latency_error_ms": abs(1000 * (delayed.actuation - baseline.actuation) - ACTUATION_LATENCY_MS),
    }
