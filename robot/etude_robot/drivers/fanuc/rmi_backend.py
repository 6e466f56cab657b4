"""Motion by RMI alone: one short planned move at a time, each of which ends at rest."""

import math
import time

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import WorkcellSpec
from etude_robot.control.clocks import RealTimeClock
from etude_robot.drivers.fanuc.j3_coupling import check_pose, from_controller_angles, to_controller_angles
from etude_robot.drivers.fanuc.rmi_client import RmiReply, check_reply
from etude_robot.drivers.fanuc.rmi_session import RmiSession, require_address
from etude_robot.drivers.industrial.backend import BackendSample
from etude_robot.drivers.industrial.kinematic_models import LR_MATE
from etude_robot.drivers.industrial.trajectory_generator import TRACKING_SPEED_FRACTION, TrajectoryLimits

CYCLE_RATE_HZ = 40
MAX_MOVE_DURATION_S = 0.3  # at the speed limits; a move is never interrupted, so this bounds the stopping distance
MOVE_TIMEOUT_S = 5.0  # a low speed override lengthens a move
MIN_MOVE_DEG = 0.005


class RmiBackend:
    """The `MotionBackend` of a FANUC controller without Stream Motion."""

    def __init__(self, rig_config: RigConfig, workcell: WorkcellSpec) -> None:
        self.workcell = workcell
        self.is_moving = False
        self._settings = rig_config.fanuc
        self._j3_from_horizon = rig_config.fanuc.j3 != "link"
        self._session: RmiSession | None = None
        self._limits: TrajectoryLimits | None = None  # set while motion is enabled
        self._commanded_joints = np.zeros(6)
        self._target_joints = self._commanded_joints
        self._clock = RealTimeClock(CYCLE_RATE_HZ)
        self._move_start_time = 0.0

    def connect(self) -> None:
        """Open the RMI session and verify the J3 convention."""
        require_address(self._settings)
        self._session = RmiSession(self._settings)
        self._check_pose()

    def enable_motion(self, clear_faults: bool) -> None:
        """Start the RMI program at the current pose. With `clear_faults`, reconnect and reset the controller first."""
        if clear_faults:
            self.close()
            self.connect()
        self._connected_session.prepare_controller(clear_faults)
        self._connected_session.start_program()
        self._commanded_joints = from_controller_angles(self._read_controller_joints(), self._j3_from_horizon)
        self._target_joints = self._commanded_joints
        self._limits = TrajectoryLimits(self.workcell, self._commanded_joints)

    def run_cycle(self) -> BackendSample:
        """Wait for the next cycle, read the joints, and start the next move if the previous one has finished."""
        self._clock.advance_tick()
        try:
            session = self._connected_session
            request_time = time.monotonic()
            joints = from_controller_angles(self._read_controller_joints(), self._j3_from_horizon)
            session.poll_messages()
            if session.fault:
                self._disable_motion()
            elif self._limits and not self.is_moving:
                self._start_move(self._limits)
            elif self.is_moving and request_time - self._move_start_time > MOVE_TIMEOUT_S:
                session.abort_program()  # otherwise the move would resume whenever the controller continued
                raise EtudeError("The controller did not finish a move; release HOLD, and raise the speed override.")
        except EtudeError, OSError:
            self._disable_motion()
            raise
        return BackendSample(time=request_time, joints=joints, grip=session.grip, fault=session.fault)

    def set_target(self, joints: np.ndarray, grip: float) -> None:
        """Set the next move's target `joints` [6] in degrees, and `grip`. Ignored while motion is disabled."""
        if self._limits:
            self._target_joints = joints
            self._connected_session.set_grip_target(grip)

    def stop_motion(self) -> None:
        """Start no further move. The current move finishes."""
        self._target_joints = self._commanded_joints

    def close(self) -> None:
        """Abort the RMI program and disconnect."""
        self._disable_motion()
        if self._session:
            self._session.close()
            self._session = None

    @property
    def _connected_session(self) -> RmiSession:
        if not self._session:
            raise EtudeError("The controller is not connected; check its power and cable.")
        return self._session

    def _disable_motion(self) -> None:
        self._limits = None
        self.is_moving = False

    def _read_controller_joints(self) -> np.ndarray:
        angles = self._connected_session.rmi.call_command("FRC_ReadJointAngles")["JointAngle"]
        return np.array([angles[f"J{number}"] for number in range(1, 7)], float)

    def _check_pose(self) -> None:
        position = self._connected_session.rmi.call_command("FRC_ReadCartesianPosition")["Position"]
        check_pose(
            workcell=self.workcell,
            reported_joints=self._read_controller_joints(),
            pose=np.array([position[axis] for axis in "XYZWPR"], float),
            j3_from_horizon=self._j3_from_horizon,
        )

    def _start_move(self, limits: TrajectoryLimits) -> None:
        start_joints = self._commanded_joints
        displacement = self._target_joints - self._commanded_joints
        if np.abs(displacement).max() < MIN_MOVE_DEG:
            return
        duration_s = (
            limits.compute_min_step_duration(np.array([start_joints, self._target_joints])) / TRACKING_SPEED_FRACTION
        )
        fraction = min(1, MAX_MOVE_DURATION_S / duration_s)
        if not limits.allows_path(np.linspace(start_joints, start_joints + fraction * displacement, 16)):
            return
        # At 100%, the joint that needs longest would move at its top speed.
        speed_percent = (
            100
            * np.abs(to_controller_angles(displacement, self._j3_from_horizon) / LR_MATE.max_speed_deg_s).max()
            / duration_s
        )
        self._commanded_joints = start_joints + fraction * displacement
        self.is_moving = True
        self._move_start_time = time.monotonic()
        angles = [*to_controller_angles(self._commanded_joints, self._j3_from_horizon).tolist(), 0.0, 0.0, 0.0]
        self._connected_session.rmi.send_instruction(
            "FRC_JointMotionJRep",
            self._on_move_finished,
            JointAngle={f"J{number}": round(angle, 4) for number, angle in enumerate(angles, 1)},
            SpeedType="Percent",
            Speed=max(1, math.floor(speed_percent)),
            TermType="FINE",
            TermValue=0,
        )

    def _on_move_finished(self, reply: RmiReply) -> None:
        self.is_moving = False
        check_reply(reply)
