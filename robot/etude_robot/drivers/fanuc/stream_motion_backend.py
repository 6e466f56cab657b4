"""Motion by Stream Motion: the driver replies to each status packet with the next trajectory point."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import WorkcellSpec
from etude_robot.drivers.fanuc import alarms, packets
from etude_robot.drivers.fanuc.j3_coupling import check_pose, from_controller_angles, to_controller_angles
from etude_robot.drivers.fanuc.packets import HEADER_STRUCT, StatusPacket
from etude_robot.drivers.fanuc.rmi_client import check_reply
from etude_robot.drivers.fanuc.rmi_session import RmiSession, require_address
from etude_robot.drivers.industrial.backend import BackendSample, get_joint_rate_limits
from etude_robot.drivers.industrial.trajectory_generator import TrajectoryGenerator

REPLY_TIMEOUT_S = 1.0
PROGRAM_START_TIMEOUT_S = 2.0
START_QUEUE_DEPTH = 7  # commands buffered before motion starts: the cycles by which one may be late
CONTROLLER_LIMIT_FRACTION = 0.8  # of the controller's own limits
ROUNDING_JERK_DEG_S3 = 240.0  # the jerk that float32 rounding can add
POSE_CHECK_INTERVAL_CYCLES = 16  # repeated, since a wrong J3 convention is undetectable while J2 is zero


class StreamMotionBackend:
    """The `MotionBackend` of a FANUC controller with Stream Motion.

    RMI, if available, handles alarms, resets and the gripper.
    """

    def __init__(self, rig_config: RigConfig, workcell: WorkcellSpec) -> None:
        self.workcell = workcell
        self._rig_config = rig_config
        self._settings = rig_config.fanuc
        self._dialect = rig_config.fanuc.dialect
        self._j3_from_horizon = (
            self._dialect == "classic" if rig_config.fanuc.j3 == "dialect" else rig_config.fanuc.j3 == "horizon"
        )
        self._session: RmiSession | None = None
        self._trajectory_generator: TrajectoryGenerator | None = None  # set while the controller accepts commands
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._version = 1
        self._period_s = packets.CYCLE_PERIOD_S
        self._last_sequence = 0
        self._is_motion_enabled = False
        self._pose_error: str | None = None

    @property
    def is_moving(self) -> bool:
        """Whether the current trajectory has points left."""
        return bool(self._trajectory_generator and self._trajectory_generator.is_moving)

    def connect(self) -> None:
        """Negotiate the protocol, read the controller's limits, start the stream and verify the J3 convention."""
        settings = self._settings
        require_address(settings)
        # RMI connects first, so that a second client is rejected before it can stop the first one's stream.
        self._session = RmiSession(settings) if settings.rmi_port else None
        self._socket.close()
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._pose_error = None
        self._socket.settimeout(REPLY_TIMEOUT_S)
        try:
            self._socket.connect((settings.address, settings.stream_port))
            self._version = packets.PROTOCOL_VERSIONS["fanuc"] if self._dialect == "fanuc" else 1
            self._socket.send(HEADER_STRUCT.pack(packets.TYPE_STOP, self._version))
            self._negotiate_protocol()
            self._rate_limits = np.minimum(get_joint_rate_limits(self._rig_config, 6), self._read_rate_limits())
            self._socket.send(HEADER_STRUCT.pack(packets.START_PACKET_TYPES[self._dialect], self._version))
            status = self._receive_status()
        except OSError as error:
            raise EtudeError(
                f"{settings.address} does not answer Stream Motion in the {self._dialect} dialect ({error}); try the "
                'other fanuc.dialect, or fanuc.motion = "rmi" if the controller lacks option J519, Stream Motion.'
            ) from error
        check_pose(
            workcell=self.workcell,
            reported_joints=status.joints,
            pose=status.pose,
            j3_from_horizon=self._j3_from_horizon,
        )

    def enable_motion(self, clear_faults: bool) -> None:
        """Start the controller's program and stream from the current pose.

        With `clear_faults`, reconnect and reset the controller first.
        """
        if self._trajectory_generator and not self.run_cycle().fault:
            return  # the fault came from the driver, and the stream is still running
        if clear_faults:
            self.close()
            self.connect()
        if session := self._session:
            session.prepare_controller(clear_faults)
            if not self._receive_latest_status().status_bits & packets.STATUS_ACCEPTING:
                session.start_program(require_full_override=self._dialect == "classic")
                session.rmi.send_instruction("FRC_Call", check_reply, ProgramName=self._settings.program)
        self._receive_latest_status()
        status = self._wait_for_status(
            lambda status: (
                status.status_bits & (packets.STATUS_ACCEPTING | packets.STATUS_MOVING) == packets.STATUS_ACCEPTING
            )
        )
        if fault := self._get_fault(status):
            raise EtudeError(fault)
        if not status.status_bits & packets.STATUS_ACCEPTING or status.status_bits & packets.STATUS_MOVING:
            raise EtudeError(f"The controller is not waiting for motion; run {self._settings.program} on it, in AUTO.")
        self._trajectory_generator = TrajectoryGenerator(
            workcell=self.workcell,
            joints=from_controller_angles(status.joints, self._j3_from_horizon),
            period_s=self._period_s,
            rate_limits=self._rate_limits,
        )
        self._is_motion_enabled = True
        self._last_sequence = status.sequence - 1
        self._reply_to_status(status)

    def run_cycle(self) -> BackendSample:
        """Block until the next status packet, reply with the next point, and return the measurements."""
        try:
            status = self._receive_status()
            self._reply_to_status(status)
        except OSError as error:
            self._trajectory_generator = None
            raise EtudeError("The controller has stopped sending its status; check its power and cable.") from error
        now = time.monotonic()
        session = self._session
        if session:
            session.poll_messages()
        if status.sequence % POSE_CHECK_INTERVAL_CYCLES == 0:
            try:
                check_pose(
                    workcell=self.workcell,
                    reported_joints=status.joints,
                    pose=status.pose,
                    j3_from_horizon=self._j3_from_horizon,
                )
            except EtudeError as error:
                self._pose_error = str(error)
        joints = from_controller_angles(status.joints, self._j3_from_horizon)
        return BackendSample(
            time=now, joints=joints, grip=session.grip if session else None, fault=self._get_fault(status)
        )

    def set_target(self, joints: np.ndarray, grip: float) -> None:
        """Replan toward `joints` [6] in degrees, and set `grip`. Ignored while motion is disabled."""
        if self._trajectory_generator:
            self._trajectory_generator.set_target(joints)
            if self._session:
                self._session.set_grip_target(grip)

    def stop_motion(self) -> None:
        """Replan to brake."""
        if self._trajectory_generator:
            self._trajectory_generator.stop_motion()

    def close(self) -> None:
        """Brake, flag the last command and disconnect. A stream that ends in this way raises no alarm."""
        with contextlib.suppress(OSError):
            if self._trajectory_generator:
                self.stop_motion()
                for _ in range(packets.COMMAND_QUEUE_CAPACITY):  # the controller's filters come to rest too
                    self._reply_to_status(self._receive_status())
                    while self.is_moving:
                        self._reply_to_status(self._receive_status())
                self._reply_to_status(self._receive_status(), is_last=True)
                self._wait_for_status(
                    lambda status: not status.status_bits & (packets.STATUS_RECEIVED | packets.STATUS_MOVING)
                )
            self._socket.send(HEADER_STRUCT.pack(packets.TYPE_STOP, self._version))
        self._socket.close()
        if self._session:
            self._session.close()
        self._trajectory_generator = None
        self._session = None
        self._is_motion_enabled = False

    def _exchange_packet(self, packet: bytes, reply_struct: struct.Struct) -> tuple[int, ...]:
        self._socket.send(packet)
        deadline = time.monotonic() + REPLY_TIMEOUT_S
        while time.monotonic() < deadline:
            if len(reply := self._socket.recv(1024)) == reply_struct.size and reply[:4] == packet[:4]:
                return reply_struct.unpack(reply)
        raise TimeoutError("timed out")

    def _negotiate_protocol(self) -> None:
        if self._dialect == "classic":
            with contextlib.suppress(TimeoutError):  # version 1 does not reply to this request
                self._version = min(
                    self._exchange_packet(HEADER_STRUCT.pack(packets.TYPE_VERSION, 1), HEADER_STRUCT)[1],
                    packets.PROTOCOL_VERSIONS["classic"],
                )
            return
        self._exchange_packet(
            packets.encode_capability(packets.TYPE_SET_CAPABILITY, START_QUEUE_DEPTH), packets.CAPABILITY_STRUCT
        )
        self._period_s = (
            self._exchange_packet(packets.encode_capability(packets.TYPE_GET_CAPABILITY), packets.CAPABILITY_STRUCT)[3]
            / 1000
        )
        # With a map left by another program, the zeros in each command would switch outputs off.
        if error := self._exchange_packet(packets.EMPTY_IO_MAP_PACKET, packets.IO_MAP_REPLY_STRUCT)[1]:
            raise EtudeError(f"The controller refused an empty I/O map with error {error}; restart it.")

    def _read_rate_limits(self) -> np.ndarray:
        """Return the rate limits [3, 6] from the minimum of each table, so that they hold at any payload and speed."""
        limits = np.zeros((3, 6))
        for derivative_index, axis in np.ndindex(limits.shape):
            request = packets.LIMITS_REQUEST_STRUCT.pack(packets.TYPE_LIMITS, self._version, axis + 1, derivative_index)
            limits[derivative_index, axis] = min(
                filter(None, self._exchange_packet(request, packets.LIMITS_REPLY_STRUCT)[6:]), default=0
            )
        limits *= CONTROLLER_LIMIT_FRACTION
        limits[2] -= ROUNDING_JERK_DEG_S3 * (self._version == 1)
        limits[:, 1:3] = np.minimum(limits[:, 1:3], limits[:, 2:3] / 2)  # J3's motor also compensates for J2's motion
        if not (limits > 0).all():
            raise EtudeError("The controller reports limits of zero; abort its program, and try again.")
        return limits

    def _receive_status(self) -> StatusPacket:
        while not (status := packets.decode_status(self._dialect, self._socket.recv(1024))):
            pass
        return status

    def _receive_latest_status(self) -> StatusPacket:
        """Discard the status packets that queued up during a blocking RMI call, and return the next one."""
        self._socket.settimeout(0)
        with contextlib.suppress(BlockingIOError):
            while True:
                self._socket.recv(1024)
        self._socket.settimeout(REPLY_TIMEOUT_S)
        return self._receive_status()

    def _wait_for_status(self, predicate: Callable[[StatusPacket], bool]) -> StatusPacket:
        """Return the first status that satisfies `predicate`, or the latest one at a timeout or an RMI fault."""
        deadline = time.monotonic() + PROGRAM_START_TIMEOUT_S
        while not predicate(status := self._receive_status()) and time.monotonic() < deadline:
            if self._session:
                self._session.poll_messages()
                if self._session.fault:
                    break
        return status

    def _reply_to_status(self, status: StatusPacket, is_last: bool = False) -> None:
        """Send one point for each sequence number up to that of `status`: this covers lost and duplicate packets."""
        if (
            not status.status_bits & packets.STATUS_ACCEPTING
            or abs(status.sequence - self._last_sequence) > packets.COMMAND_QUEUE_CAPACITY
        ):
            self._trajectory_generator = None
        while self._trajectory_generator and self._last_sequence < status.sequence:
            self._last_sequence += 1
            point = to_controller_angles(self._trajectory_generator.step(), self._j3_from_horizon)
            ends_stream = is_last and self._last_sequence == status.sequence
            self._socket.send(
                packets.encode_command(self._dialect, self._version, self._last_sequence, point, ends_stream)
            )

    def _get_fault(self, status: StatusPacket) -> str | None:
        if status.robot_bits & packets.ROBOT_ESTOP_PRESSED:
            return f"{alarms.ESTOP_MESSAGE}."
        if status.robot_bits & packets.ROBOT_PENDANT_ENABLED:
            return f"{alarms.PENDANT_ENABLED_MESSAGE}."
        if specific_fault := (self._session and self._session.fault) or self._pose_error:
            return specific_fault
        if status.robot_bits & packets.ROBOT_IN_ERROR or (self._is_motion_enabled and not self._trajectory_generator):
            return "The controller has stopped taking motion; its pendant shows why."
        return None
