"""A rig with a FANUC or Flexiv arm in a workcell."""

import contextlib
import getpass
import os
import resource
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import RobotSpec, WorkcellSpec
from etude_core.storage.workspace import Workspace
from etude_robot.cameras.stream import CameraSet
from etude_robot.control.clocks import RealTimeClock
from etude_robot.control.workcell_safety_filter import WorkcellSafetyFilter
from etude_robot.drivers.industrial.arm import IndustrialArm
from etude_robot.drivers.industrial.driver_process import REAL_TIME_PRIORITY
from etude_robot.drivers.industrial.workcell import get_state_names, make_action_space, make_workcell, require_box
from etude_robot.interfaces import Rig
from etude_robot.rigs.backend import RigBackend
from etude_robot.rigs.checks import CheckResult, run_check
from etude_robot.rigs.spec_builder import make_base_spec
from etude_robot.teleop.cartesian_teleoperator import CartesianTeleoperator
from etude_robot.teleop.input_devices import open_input_device


def make_industrial_spec(rig_config: RigConfig, workcell: WorkcellSpec) -> RobotSpec:
    """Return the spec of an arm in `workcell`. Only a fenced workcell allows motion to start automatically."""
    action_space = make_action_space(rig_config, workcell)
    spec = make_base_spec(rig_config, get_state_names(workcell, action_space), action_space)
    return replace(spec, workcell=workcell, allows_auto_start=rig_config.cell.fenced)


def _check_box(config: RigConfig) -> str:
    require_box(config)
    return "is set; " + ("resets begin without Enter" if config.cell.fenced else "every motion waits for Enter")


def _check_arm(workspace: Workspace, config: RigConfig) -> str:
    with contextlib.closing(IndustrialArm(workspace, config, enable_motion=False)) as arm:
        reading = arm.read()
        spec = make_industrial_spec(config, arm.workcell)
    position_mm = [round(reading.state[spec.state_names.index(axis)]) for axis in "xyz"]
    position_text = f"the {'tip' if config.cell.tool_mm else 'flange'} is at {position_mm} mm"
    if fault := reading.fault or WorkcellSafetyFilter(spec, arm.workcell).detect_fault(reading.state):
        raise EtudeError(f"{fault} Now {position_text}.")
    return f"matches the nominal kinematics; {position_text}"


def _check_input_device(workspace: Workspace, config: RigConfig) -> str:
    with open_input_device(workspace, config.teleop):
        return config.teleop.device


def _check_real_time_priority() -> CheckResult:
    if os.geteuid() == 0 or resource.getrlimit(resource.RLIMIT_RTPRIO)[0] not in range(REAL_TIME_PRIORITY):
        return CheckResult("real time", "ok", "the driver may have priority")
    fix = f"Add `{getpass.getuser()} - rtprio {REAL_TIME_PRIORITY}` to /etc/security/limits.conf, and log in again."
    return CheckResult("real time", "todo", f"A busy computer can make the stream late. {fix}")


class IndustrialRigBackend(RigBackend):
    """The backend of `kind = "fanuc"` and `kind = "flexiv"`."""

    def make_spec(self, workspace: Workspace, config: RigConfig) -> RobotSpec:
        """Return the spec with the vendor's nominal joint ranges. Raises if the tool or the box is not configured."""
        require_box(config)
        return make_industrial_spec(config, make_workcell(config))

    @contextlib.contextmanager
    def open_rig(self, workspace: Workspace, config: RigConfig) -> Iterator[Rig]:
        """Open the input device and the cameras, and then start the driver process."""
        require_box(config)
        with (
            open_input_device(workspace, config.teleop) as device,
            contextlib.closing(CameraSet(workspace, config)) as cameras,
        ):
            cameras.wait_for_frames()
            with contextlib.closing(IndustrialArm(workspace, config)) as arm:
                teleoperator = CartesianTeleoperator(config, device, lambda: arm.grip)
                yield Rig(
                    name=config.kind,
                    spec=make_industrial_spec(config, arm.workcell),
                    clock=RealTimeClock(config.rate_hz),
                    arm=arm,
                    cameras=cameras,
                    teleoperator=teleoperator,
                    jog_axis=teleoperator.jog_axis,
                    clear_fault=arm.clear_fault,
                )

    def run_checks(self, workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
        """Check the box, the arm's pose and faults, the input device and, for Stream Motion, real-time priority."""
        yield run_check("box", partial(_check_box, config))
        yield run_check("arm", partial(_check_arm, workspace, config))
        yield run_check("teleoperation", partial(_check_input_device, workspace, config))
        if config.kind == "fanuc" and config.fanuc.motion == "stream":
            yield _check_real_time_priority()
