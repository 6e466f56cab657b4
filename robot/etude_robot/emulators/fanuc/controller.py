"""A FANUC controller's motion, alarms and Stream Motion protocol checks, without sockets or a clock."""

from collections import deque

import numpy as np

from etude_robot.drivers.fanuc import packets
from etude_robot.drivers.fanuc.j3_coupling import from_controller_angles, to_controller_angles
from etude_robot.drivers.fanuc.packets import CYCLE_PERIOD_S, HEADER_STRUCT, Dialect
from etude_robot.drivers.industrial.kinematic_models import LR_MATE
from etude_robot.drivers.industrial.kinematics import matrix_to_xyzwpr
from etude_robot.emulators.industrial.simulation import PeakRateTracker, WorkcellSimulation

# The speeds are FANUC's. The accelerations and jerks are plausible values, not measured ones.
JOINT_RATE_LIMITS = np.outer([1, 1 / 0.48, 1 / 0.48 / 0.24], LR_MATE.max_speed_deg_s)
FIRST_COMMAND_TOLERANCE_DEG = 0.05  # from the arm's joint angles
COAST_TIME_S = 0.18  # to stop after an alarm
COLLISION_FORCE_N = 250.0
_RATE_LIMIT_ALARMS = ("MOTN-609", "MOTN-610", "MOTN-611")
_PACKET_SIZES_BYTES = {
    "classic": {0: 8, 2: 8, 6: 8, 3: 16, 1: 64, 5: 104},
    "fanuc": {200: 8, 2: 8, 3: 16, 7: 28, 8: 28, 203: 520, 201: 344},
}


class EmulatedFanucController:
    period_s = CYCLE_PERIOD_S

    def __init__(self, simulation: WorkcellSimulation, dialect: Dialect) -> None:
        self.simulation = simulation
        self.dialect = dialect
        self.version = packets.PROTOCOL_VERSIONS[dialect]
        self.j3_from_horizon = dialect == "classic"
        self.estop_pressed = False
        self.pendant_enabled = False
        self.tolerates_late_commands = False  # unlike a real controller
        self.active_alarm: str | None = None
        self.alarm_history: list[str] = []
        self.command_peaks = PeakRateTracker(CYCLE_PERIOD_S)
        # Whether a program is waiting at IBGN start. In the classic dialect it is already running.
        self.accepts_commands = dialect == "classic"
        self.sends_status = False
        self.sequence = 0  # of the last status
        self.planned_points: deque[np.ndarray] = deque()  # the points of an RMI motion instruction, in degrees
        self._start_queue_depth = 7  # $STMO.$START_MOVE
        self._queue: deque[tuple[np.ndarray, bool]] = deque()
        self._last_command_sequence: int | None = None
        self._draining = False
        self._velocity = np.zeros(6)  # degrees per cycle

    def raise_alarm(self, alarm: str) -> None:
        if alarm != self.active_alarm:
            self.alarm_history.append(alarm)
        self.active_alarm = alarm
        self.abort_motion()

    def abort_motion(self) -> None:
        """End the stream, and decelerate to rest over `COAST_TIME_S`."""
        self._end_stream()
        self.accepts_commands = False
        cycle_count = round(COAST_TIME_S / CYCLE_PERIOD_S) * self._velocity.any()
        self.planned_points = deque(
            self.simulation.setpoint + np.outer(np.linspace(1, 0, cycle_count).cumsum(), self._velocity)
        )
        self._velocity = np.zeros(6)

    def reset_alarm(self) -> bool:
        """Clear the alarm unless the emergency stop or the pendant is on. Return whether it is clear."""
        if not (self.estop_pressed or self.pendant_enabled):
            self.active_alarm = None
        return not self.active_alarm

    def handle_packet(self, packet: bytes) -> bytes | None:
        """Process one Stream Motion packet, and return its reply if its type has one."""
        packet_type, version = HEADER_STRUCT.unpack_from(packet.ljust(HEADER_STRUCT.size))
        if _PACKET_SIZES_BYTES[self.dialect].get(packet_type) != len(packet) or (
            packet_type == packets.TYPE_VERSION and self.version == 1
        ):
            return None
        if packet_type == packets.TYPE_VERSION:
            return HEADER_STRUCT.pack(packet_type, self.version)
        if packet_type == packets.TYPE_STOP:
            self.sends_status = False
        elif (
            packet_type in packets.COMMAND_STRUCTS
            and not 1 + (packet_type == packets.TYPE_COMMAND_FLOAT64) <= version <= self.version
        ):
            self.raise_alarm("MOTN-607")
        elif packet_type == packets.START_PACKET_TYPES[self.dialect]:
            self.sends_status = True
            self.sequence = 0
        elif packet_type == packets.TYPE_LIMITS:
            _, _, axis, rate = packets.LIMITS_REQUEST_STRUCT.unpack(packet)
            limit = JOINT_RATE_LIMITS[rate, axis - 1] if 1 <= axis <= 6 and rate < 3 else 0
            return packets.LIMITS_REPLY_STRUCT.pack(packet_type, version, axis, rate, 4000, 200, *[limit] * 40)
        elif packet_type in (packets.TYPE_GET_CAPABILITY, packets.TYPE_SET_CAPABILITY):
            if packet_type == packets.TYPE_SET_CAPABILITY:
                self._start_queue_depth = min(9, packets.CAPABILITY_STRUCT.unpack(packet)[4])
            return packets.CAPABILITY_STRUCT.pack(
                packet_type, version, 1, round(1000 * CYCLE_PERIOD_S), self._start_queue_depth, self.version, 0
            )
        elif packet_type == packets.TYPE_IO_MAP:
            return packets.IO_MAP_REPLY_STRUCT.pack(packet_type, 0, 0)
        elif self.accepts_commands:
            self._enqueue_command(packet_type, packet)
        return None

    def run_cycle(self) -> None:
        """Execute one queued command or planned point, and raise the alarms that are due."""
        if self.estop_pressed or self.pendant_enabled:
            self.raise_alarm("SRVO-001" if self.estop_pressed else "SRVO-003")
        elif np.linalg.norm(self.simulation.force) > COLLISION_FORCE_N and self._velocity.any():
            self.raise_alarm("SRVO-050")
        previous_setpoint = self.simulation.setpoint
        if self._draining and self._queue:
            self._execute_point(*self._queue.popleft())
        elif self._draining and not self.tolerates_late_commands:
            self.raise_alarm("MOTN-603")
        if self.planned_points:
            self.simulation.setpoint = self.planned_points.popleft()
        self._velocity = (self.simulation.setpoint - previous_setpoint) * (not self.active_alarm)

    def make_status_packet(self) -> bytes | None:
        """Return the next status packet, or None if none is to be sent."""
        unanswered_count = self.sequence - (self._last_command_sequence or self.sequence)
        if not self.sends_status or (self.tolerates_late_commands and unanswered_count >= self._start_queue_depth):
            return None
        self.sequence += 1
        is_moving = bool(self.planned_points or self._velocity.any())
        status_bits = np.dot(
            [self.accepts_commands, self._last_command_sequence is not None, not self.active_alarm, is_moving],
            [1, 2, 4, 8],
        )
        robot_bits = np.dot([bool(self.active_alarm), self.pendant_enabled, self.estop_pressed], [1, 2, 4]) * (
            self.dialect == "fanuc"
        )
        values = np.zeros((3, 9))
        values[0, :6] = self.get_flange_pose()
        values[1, :6] = to_controller_angles(self.simulation.joint_positions, self.j3_from_horizon)
        header = packets.STATUS_PACKET_TYPES[self.dialect], self.version, self.sequence
        return packets.STATUS_STRUCTS[self.dialect].pack(
            *header, status_bits, robot_bits, 8 * self.sequence % 2**32, *values.flat
        )

    def get_flange_pose(self) -> np.ndarray:
        """Return x, y and z in mm, and W, P and R in degrees [6]."""
        return matrix_to_xyzwpr(self.simulation.get_site_frame("flange"))

    def is_within_joint_limits(self, joints: np.ndarray) -> bool:
        return bool(((LR_MATE.joint_low <= joints) & (joints <= LR_MATE.joint_high)).all())

    def _end_stream(self) -> None:
        self._queue.clear()
        self._last_command_sequence = None
        self._draining = False

    def _enqueue_command(self, packet_type: int, packet: bytes) -> None:
        _, _, sequence, is_last, switch, padding, *positions = packets.COMMAND_STRUCTS[packet_type].unpack(packet)
        point = np.array(positions[:6])
        is_first = self._last_command_sequence is None
        if packet_type == packets.TYPE_COMMAND and not switch:  # I/O only
            return
        if (padding != packets.JOINT_STYLE) if packet_type == packets.TYPE_COMMAND else (switch != 1):
            self.raise_alarm("MOTN-602")  # Cartesian commands are not emulated
        elif sequence > self.sequence or not (is_first or sequence - 1 == self._last_command_sequence):
            self.raise_alarm("MOTN-600")
        elif len(self._queue) == packets.COMMAND_QUEUE_CAPACITY:
            self.raise_alarm("MOTN-604")
        elif (
            is_first
            and not np.abs(from_controller_angles(point, self.j3_from_horizon) - self.simulation.joint_positions).max()
            < FIRST_COMMAND_TOLERANCE_DEG
        ):
            self.raise_alarm("MOTN-625")
        else:
            if is_first:
                self.command_peaks.reset_history(point)
            self._last_command_sequence = sequence
            self._queue.append((point, bool(is_last)))
            self._draining |= is_last or len(self._queue) >= self._start_queue_depth

    def _execute_point(self, point: np.ndarray, is_last: bool) -> None:
        exceeds_limit = ~(self.command_peaks.add_point(point) <= JOINT_RATE_LIMITS).all(1)
        if is_last and not exceeds_limit.any():  # it must end at rest
            exceeds_limit = ~(self.command_peaks.add_point(point) <= JOINT_RATE_LIMITS).all(1)
        joints = from_controller_angles(point, self.j3_from_horizon)
        if exceeds_limit.any():
            self.raise_alarm(_RATE_LIMIT_ALARMS[exceeds_limit.argmax()])
        elif not self.is_within_joint_limits(joints):
            self.raise_alarm("MOTN-017")
        else:
            self.simulation.setpoint = joints
            if is_last:
                self._end_stream()  # the program loops, and waits again
