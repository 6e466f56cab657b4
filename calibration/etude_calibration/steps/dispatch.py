"""The calibration steps that each kind of rig supports."""

from collections.abc import Mapping
from dataclasses import dataclass

from etude_calibration.steps import cameras, koch
from etude_calibration.steps.context import CalibrationStep, StepContext, StepResult
from etude_core.config.rig_config import RigKind
from etude_core.errors import EtudeError
from etude_robot.drivers.dynamixel.bus import BusTimeoutError


@dataclass(frozen=True)
class _StepTable:
    steps: Mapping[str, CalibrationStep]  # by the step's name on the command line
    unsupported_message: str  # the error for any other step, with the fields {kind} and {step}


_BOARD_AND_SHIFT_STEPS = {"board": cameras.write_board, "moved": cameras.require_unmoved_cameras}
_CAMERA_STEPS = _BOARD_AND_SHIFT_STEPS | {"camera": cameras.calibrate_cameras}
_KOCH_STEPS = {
    "joints": koch.calibrate_joints,
    "geometry": koch.measure_geometry,
    "restore": koch.restore_calibration,
    "motors": koch.set_up_motors,
    "ports": koch.find_ports,
    "latency": koch.measure_latency,
}
_INDUSTRIAL_TABLE = _StepTable(
    _CAMERA_STEPS, "A {kind} arm is calibrated on its own controller; the steps here are board, camera and moved."
)
_STEP_TABLES: Mapping[RigKind, _StepTable] = {
    "koch": _StepTable(_KOCH_STEPS | _CAMERA_STEPS, "A {kind} rig has no calibration step {step!r}."),
    "fanuc": _INDUSTRIAL_TABLE,
    "flexiv": _INDUSTRIAL_TABLE,
    "plugin": _StepTable(
        _BOARD_AND_SHIFT_STEPS, "A plugin's arm is calibrated with its own tools, such as lerobot-calibrate."
    ),
    "sim": _StepTable({}, "A simulated rig needs no calibration."),
}


def run_calibration_step(step_name: str, context: StepContext) -> StepResult:
    """Run a step while holding the workspace's lock. Raises `EtudeError` if this kind of rig does not support it."""
    table = _STEP_TABLES[context.config.kind]
    if step_name not in table.steps:
        raise EtudeError(table.unsupported_message.format(kind=context.config.kind, step=step_name))
    try:
        with context.workspace.acquire_lock():
            return table.steps[step_name](context)
    except BusTimeoutError:
        raise EtudeError("A servo stopped answering; check its power and cables, and run this again.") from None
