"""One Dynamixel servo: its control table, its access rules, and its position setpoint."""

import math
import time
from collections import deque

from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.registers import COUNTS_PER_REVOLUTION, Register
from etude_robot.drivers.koch.calibration import RADIANS_PER_COUNT

RANGE_ERROR = 4
LENGTH_ERROR = 5
LIMIT_ERROR = 6
ACCESS_ERROR = 7
CONTROL_TABLE_SIZE_BYTES = 148
MAX_SPEED_RAD_S = math.radians(360)  # without a velocity profile
GOAL_JUMP_THRESHOLD_RAD = math.radians(8)  # from both the previous goal and the joint angle
BOOT_TIME_S = 0.3

_READ_ONLY_ADDRESSES = {*range(7), reg.HARDWARE_ERROR_STATUS.address, *range(120, CONTROL_TABLE_SIZE_BYTES)}
_VALID_VALUES: dict[Register, range | tuple[int, ...]] = {
    reg.ID: range(253),
    reg.BAUD_RATE: range(len(reg.BAUD_RATES)),
    reg.OPERATING_MODE: (0, 1, 3, 4, 5, 16),
    reg.HOMING_OFFSET: range(-1_044_479, 1_044_480),
    reg.MAX_POSITION_LIMIT: range(COUNTS_PER_REVOLUTION),
    reg.MIN_POSITION_LIMIT: range(COUNTS_PER_REVOLUTION),
    reg.TORQUE_ENABLE: range(2),
    reg.BUS_WATCHDOG: range(128),
    reg.GOAL_POSITION: range(-1_048_575, 1_048_576),
}


class EmulatedServo:
    def __init__(self, model_number: int, mounting_offset: int, angle: float, direction: int = 1) -> None:
        """`mounting_offset` is the encoder count at angle zero, `angle` is in rad, and `direction` is 1 or -1."""
        self.mounting_offset = mounting_offset
        self.direction = direction
        self.angle = self.setpoint = angle  # rad
        self.velocity = 0.0  # rad/s; extrapolates the position for a read between two physics steps
        self.measured_at = 0.0  # monotonic time of `angle`, in s
        self.is_powered_off = False
        self.goal_jumps: deque[float] = deque(maxlen=1000)  # rad
        self.control_table = bytearray(CONTROL_TABLE_SIZE_BYTES)
        self[reg.MODEL_NUMBER] = model_number
        self[reg.FIRMWARE_VERSION] = 52
        self[reg.PRESENT_INPUT_VOLTAGE] = 50
        self[reg.PRESENT_TEMPERATURE] = 35
        self.factory_reset()

    def __getitem__(self, register: Register) -> int:
        return register.unpack(self.control_table)

    def __setitem__(self, register: Register, value: int) -> None:
        self.control_table[register.address : register.address + register.size] = register.pack(value)

    def factory_reset(self) -> None:
        """Restore the default EEPROM registers, including ID 1 and 57,600 baud."""
        self.control_table[reg.ID.address : reg.TORQUE_ENABLE.address] = bytes(
            reg.TORQUE_ENABLE.address - reg.ID.address
        )
        self[reg.ID] = 1
        self[reg.BAUD_RATE] = 1
        self[reg.RETURN_DELAY_TIME] = 250
        self[reg.OPERATING_MODE] = reg.POSITION_MODE
        self[reg.CURRENT_LIMIT] = 1750
        self[reg.MAX_POSITION_LIMIT] = COUNTS_PER_REVOLUTION - 1
        self.reboot(0)

    def reboot(self, duration_s: float = BOOT_TIME_S) -> None:
        """Clear the RAM registers, and ignore packets for `duration_s`."""
        self.control_table[reg.TORQUE_ENABLE.address : reg.PRESENT_POSITION.address] = bytes(
            reg.PRESENT_POSITION.address - reg.TORQUE_ENABLE.address
        )
        self._last_packet_time = self._boot_complete_time = time.monotonic() + duration_s
        self._reset_control_state()

    def _reset_control_state(self) -> None:
        """Clear the revolution count, and restore the default gains and profile."""
        self._revolution_count = 0
        self._revolution_count = -((self._compute_position_count() - self[reg.HOMING_OFFSET]) // COUNTS_PER_REVOLUTION)
        self[reg.P_GAIN] = 400
        self[reg.I_GAIN] = 0
        self[reg.D_GAIN] = 0
        self[reg.PROFILE_VELOCITY] = 0
        self[reg.GOAL_CURRENT] = self[reg.CURRENT_LIMIT]
        self[reg.GOAL_POSITION] = self._compute_position_count()
        self._update_goal()

    @property
    def _drive_sign(self) -> int:
        return -1 if self.control_table[reg.DRIVE_MODE.address] & 1 else 1

    def _compute_position_count(self) -> int:
        angle = self.angle + self.velocity * min(0.02, time.monotonic() - self.measured_at)
        count = self._drive_sign * (self.mounting_offset + self.direction * round(angle / RADIANS_PER_COUNT))
        return count + COUNTS_PER_REVOLUTION * self._revolution_count + self[reg.HOMING_OFFSET]

    def _update_goal(self) -> None:
        count = self._drive_sign * (
            self[reg.GOAL_POSITION] - self[reg.HOMING_OFFSET] - COUNTS_PER_REVOLUTION * self._revolution_count
        )
        self.goal_angle = (count - self.mounting_offset) * self.direction * RADIANS_PER_COUNT
        self._speed_rad_s = math.radians(self[reg.PROFILE_VELOCITY] * reg.VELOCITY_UNIT_DEG_S) or MAX_SPEED_RAD_S

    @property
    def torque_enabled(self) -> bool:
        return self.control_table[reg.TORQUE_ENABLE.address] == 1

    @property
    def alert_bit(self) -> int:
        return reg.ALERT_BIT if self.control_table[reg.HARDWARE_ERROR_STATUS.address] else 0

    def accept_packet(self, baud_rate: int, now: float) -> bool:
        """Return whether the servo receives a packet sent at `baud_rate`. If so, the packet resets the watchdog."""
        if (
            self.is_powered_off
            or now < self._boot_complete_time
            or reg.BAUD_RATES[self.control_table[reg.BAUD_RATE.address]] != baud_rate
        ):
            return False
        self._last_packet_time = now
        return True

    def shut_down(self, error: int) -> None:
        """Disable torque and set the hardware error bits to `error`, until a reboot."""
        self[reg.HARDWARE_ERROR_STATUS] = error
        self[reg.TORQUE_ENABLE] = 0

    def read(self, address: int, size: int) -> tuple[int, bytes]:
        """Return the protocol's error number and `size` bytes from `address`."""
        if address + size > CONTROL_TABLE_SIZE_BYTES:
            return ACCESS_ERROR, bytes(size)
        self[reg.PRESENT_POSITION] = self._compute_position_count()
        return 0, bytes(self.control_table[address : address + size])

    def write(self, address: int, data: bytes) -> int:
        """Write `data` at `address`. Return the protocol's error number; nothing changes unless it is 0."""
        end = address + len(data)
        if end > CONTROL_TABLE_SIZE_BYTES or not _READ_ONLY_ADDRESSES.isdisjoint(range(address, end)):
            return ACCESS_ERROR
        if address < reg.TORQUE_ENABLE.address and self.torque_enabled:
            return ACCESS_ERROR
        written_registers = [
            register
            for register in _VALID_VALUES
            if register.address < end and address < register.address + register.size
        ]
        if any(register.address < address or register.address + register.size > end for register in written_registers):
            return LENGTH_ERROR
        values = {register: register.unpack(data, address) for register in written_registers}
        if any(value not in _VALID_VALUES[register] for register, value in values.items()):
            return RANGE_ERROR
        if values.get(reg.OPERATING_MODE) in (0, 5) and self[reg.MODEL_NUMBER] == reg.XL430_W250:
            return RANGE_ERROR  # it has no current sensor
        if reg.GOAL_POSITION in values:
            if self[reg.BUS_WATCHDOG] == -1:
                return RANGE_ERROR
            is_within_limits = self[reg.MIN_POSITION_LIMIT] <= values[reg.GOAL_POSITION] <= self[reg.MAX_POSITION_LIMIT]
            if self[reg.OPERATING_MODE] == reg.POSITION_MODE and not is_within_limits:
                return LIMIT_ERROR
        if values.get(reg.TORQUE_ENABLE) and self.alert_bit and not self.torque_enabled:
            return 0  # after a shutdown, only a reboot allows torque again
        self.control_table[address:end] = data
        if reg.OPERATING_MODE in values or address == reg.DRIVE_MODE.address:
            self._reset_control_state()
        previous_goal = self.goal_angle
        self._update_goal()
        if (
            self.torque_enabled
            and (jump := min(abs(self.goal_angle - reference) for reference in (previous_goal, self.angle)))
            > GOAL_JUMP_THRESHOLD_RAD
        ):
            self.goal_jumps.append(jump)
        return 0

    def advance_setpoint(self, now: float, duration_s: float) -> None:
        """Move the setpoint towards the goal at the profile's speed."""
        watchdog = self.control_table[reg.BUS_WATCHDOG.address]
        if not self.torque_enabled or self.is_powered_off:
            self.setpoint = self.angle
        elif watchdog == 0xFF or (watchdog and now - self._last_packet_time > 0.02 * watchdog):
            self.control_table[reg.BUS_WATCHDOG.address] = 0xFF
        else:
            max_step = self._speed_rad_s * duration_s
            self.setpoint += max(-max_step, min(max_step, self.goal_angle - self.setpoint))
