"""The calibration steps for cameras, which do not depend on the kind of arm."""

import contextlib

import numpy as np
from PIL import Image

from etude_calibration.camera import calibrate_camera
from etude_calibration.camera_check import check_cameras
from etude_calibration.steps.context import StepContext, StepResult, select_names
from etude_robot.cameras.charuco import SQUARE_SIZE_M, render_board_image
from etude_robot.cameras.stream import CameraSet
from etude_robot.rigs.checks import require_checks_passed

BOARD_PIXELS_PER_METER = 12_000
METERS_PER_INCH = 0.0254


def write_board(context: StepContext) -> StepResult:
    """Write the ChArUco board at its true size to the workspace's `board.pdf`."""
    path = context.workspace.root / "board.pdf"
    image = Image.fromarray(render_board_image(BOARD_PIXELS_PER_METER, margin_m=0.01))
    image.save(path, resolution=BOARD_PIXELS_PER_METER * METERS_PER_INCH)
    message = f"Print {path} at 100%, check that a square is {SQUARE_SIZE_M * 1000:.0f} mm, and glue it flat."
    return StepResult(message, "calibrate camera")


def calibrate_cameras(context: StepContext) -> StepResult:
    """Measure and store the intrinsics and the pose of each selected camera."""
    lines = []
    with contextlib.closing(CameraSet(context.workspace, context.config)) as cameras:
        streams = {stream.name: stream for stream in cameras.streams}
        for name in select_names(context.device_names, streams):
            model = calibrate_camera(name, streams[name].wait_for_frame, context.board_center_m, context.prompter)
            context.workspace.calibration_store.write(f"camera.{name}", model)
            position_mm = np.rint(1000 * np.array(model.camera_in_rig)[:3, 3]).astype(int).tolist()
            lines.append(f"Camera {name} is at {position_mm} mm; its views agree to {model.error_px:.2f} px.")
    return StepResult("\n".join(lines), "doctor")


def require_unmoved_cameras(context: StepContext) -> StepResult:
    """Raise `EtudeError` if a camera has moved since the demonstrations."""
    results = list(check_cameras(context.workspace, context.config))
    require_checks_passed(*results)
    return StepResult("\n".join(f"{result.name}: {result.text}" for result in results), "practice")
