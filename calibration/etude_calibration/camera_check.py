"""Checks that each camera delivers frames and has not moved since the demonstrations."""

import contextlib
from collections.abc import Iterator
from functools import partial

from etude_calibration import camera_shift
from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_robot.cameras.stream import CameraSet, CameraStream
from etude_robot.rigs.checks import CheckResult, run_check


def _check_stream(workspace: Workspace, config: RigConfig, stream: CameraStream) -> str:
    images = {stream.name: stream.wait_for_frame().image}
    if not camera_shift.select_fixed_cameras(config, images):
        return "delivers frames; it moves with the arm, so it is not checked for a shift"
    shifts = camera_shift.measure_camera_shifts(workspace.episodes, images)
    if stream.name not in shifts:
        return "delivers frames; there is no demonstration to compare them with"
    if warning := camera_shift.format_shift_warning(stream.name, shifts[stream.name]):
        raise EtudeError(warning)
    return "too few image features to tell whether it has moved" if shifts[stream.name] is None else "has not moved"


def check_cameras(workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
    """Yield one result for each camera of `config`. Raises `EtudeError` if a camera's library is not installed."""
    with contextlib.closing(CameraSet(workspace, config)) as cameras:
        for stream in cameras.streams:
            yield run_check(f"camera {stream.name}", partial(_check_stream, workspace, config, stream))
