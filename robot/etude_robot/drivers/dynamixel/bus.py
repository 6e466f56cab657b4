"""One serial chain of servos, through dynamixel-sdk."""

import contextlib
import os
import select
import termios
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dynamixel_sdk import COMM_SUCCESS, PortHandler, Protocol2PacketHandler

from etude_robot.drivers.dynamixel import registers
from etude_robot.drivers.dynamixel.registers import Register

DEFAULT_BAUD_RATE = 1_000_000
REPLY_TIMEOUT_S = 0.018  # beyond the transmission time; just over a USB adapter's 16 ms latency timer
_REQUEST_BYTES = 20  # still on the wire when the wait begins
SETUP_MAX_ATTEMPTS = 8  # where nothing is moving


class BusTimeoutError(Exception):
    """A servo did not reply, or did not accept a written value."""


class _SleepingPortHandler(PortHandler):  # type: ignore[misc]
    """A port that sleeps while it waits, on the monotonic clock. The SDK's busy-waits and holds the GIL."""

    deadline = 0.0

    def setPacketTimeoutMillis(self, msec: float) -> None:
        self.deadline = time.monotonic() + msec / 1000

    def setPacketTimeout(self, packet_length: int) -> None:
        self.setPacketTimeoutMillis((packet_length + _REQUEST_BYTES) * self.tx_time_per_byte + 1000 * REPLY_TIMEOUT_S)

    def isPacketTimeout(self) -> bool:
        # A preempted thread still reads a reply that arrived in time.
        overdue_s = time.monotonic() - self.deadline
        return overdue_s > (0.1 if overdue_s > 0 and self.ser.in_waiting else 0)

    def readPort(self, length: int) -> bytes:
        if length <= 0 or not select.select([self.ser.fd], [], [], max(0, self.deadline - time.monotonic()))[0]:
            return b""
        if data := os.read(self.ser.fd, length):
            return data
        raise OSError("the port has closed")


class _StuffingPacketHandler(Protocol2PacketHandler):  # type: ignore[misc]
    def addStuffing(self, packet: list[int]) -> list[int]:
        """The SDK drops the stuffed copy that it makes, and would send FF FF FD raw."""
        if b"\xff\xff\xfd" in bytes(packet[7:]):
            packet[:] = super().addStuffing(packet)
        return packet


class DynamixelBus:
    """An exclusive connection to the serial port at `path`.

    Once the port is gone, methods raise `OSError` and a new instance is required.
    """

    def __init__(self, path: Path, baud_rate: int = DEFAULT_BAUD_RATE) -> None:
        self._port = _SleepingPortHandler(str(path))
        self._packet_handler = _StuffingPacketHandler()
        self.supports_fast_sync_read = False  # whether every servo has Fast Sync Read
        self.last_read_time = 0.0  # monotonic time of the last read request, when the servos sampled
        self.has_hardware_alert = False  # whether a servo flagged a hardware error in the last read
        with self._translate_port_errors():
            self._port.setBaudRate(baud_rate)
            self._port.ser.exclusive = True
        with contextlib.suppress(ValueError, NotImplementedError):  # only some USB adapters have a latency timer
            self._port.ser.set_low_latency_mode(True)

    @contextlib.contextmanager
    def _translate_port_errors(self) -> Iterator[None]:
        try:
            yield
        except termios.error as error:
            raise OSError(*error.args) from error

    def close(self) -> None:
        """Close the serial port."""
        self._port.closePort()

    def ping(self, servo_id: int, max_attempts: int = 1) -> bool:
        """Return whether `servo_id` replies within `max_attempts`."""
        with self._translate_port_errors():
            return any(
                self._packet_handler.readTxRx(self._port, servo_id, 0, 2)[1] == COMM_SUCCESS
                for _ in range(max_attempts)
            )

    def scan_servos(self) -> dict[int, int]:
        """Return the model number of every servo that replies, by ID."""
        with self._translate_port_errors():
            return {
                servo_id: model_and_firmware[0]
                for servo_id, model_and_firmware in self._packet_handler.broadcastPing(self._port)[0].items()
            }

    def reboot_servo(self, servo_id: int) -> None:
        """Reboot `servo_id`, which disables its torque and clears its hardware error."""
        with self._translate_port_errors():
            self._packet_handler.reboot(self._port, servo_id)

    def try_sync_read(self, servo_ids: Sequence[int], address: int, size: int) -> list[bytes] | None:
        """Read `size` bytes at `address` from each servo in one attempt. Return None if a reply is missing.

        Unlike the SDK's group read, it keeps the servos' alert bits, in `has_hardware_alert`.
        """
        blocks: list[list[int]] = []  # error, ID, data
        with self._translate_port_errors():
            self._packet_handler.syncReadTx(
                self._port, address, size, list(servo_ids), len(servo_ids), self.supports_fast_sync_read
            )
            self.last_read_time = time.monotonic()
            for _ in range(1 if self.supports_fast_sync_read else len(servo_ids)):
                packet, result = self._packet_handler.rxPacket(self._port, self.supports_fast_sync_read)
                if result != COMM_SUCCESS:
                    return None
                if self.supports_fast_sync_read:
                    blocks = [packet[offset : offset + 2 + size] for offset in range(8, len(packet), size + 4)]
                elif packet[5] + 256 * packet[6] == size + 4:
                    blocks.append([packet[8], packet[4], *packet[9 : 9 + size]])
        if [block[1] for block in blocks if len(block) == 2 + size] != list(servo_ids):
            return None
        self.has_hardware_alert = any(block[0] & registers.ALERT_BIT for block in blocks)
        return [bytes(block[2:]) for block in blocks]

    def read(
        self, servo_ids: Sequence[int], *requested_registers: Register, max_attempts: int = SETUP_MAX_ATTEMPTS
    ) -> list[list[int]]:
        """Return the values [register][servo], in one sync read.

        `requested_registers` must be in order of address. Raises `BusTimeoutError` after `max_attempts`.
        """
        first_address = requested_registers[0].address
        for _ in range(max_attempts):
            if blocks := self.try_sync_read(
                servo_ids, first_address, requested_registers[-1].address + requested_registers[-1].size - first_address
            ):
                return [[register.unpack(block, first_address) for block in blocks] for register in requested_registers]
        raise BusTimeoutError

    def send(self, register: Register, values: Mapping[int, int]) -> None:
        """Send one sync write of `values`, by servo ID. Servos do not acknowledge it."""
        data = list(b"".join(bytes([servo_id]) + register.pack(value) for servo_id, value in values.items()))
        with self._translate_port_errors():
            self._packet_handler.syncWriteTxOnly(self._port, register.address, register.size, data, len(data))

    def write(self, register: Register, values: Mapping[int, int]) -> None:
        """Send `values`, by servo ID, until they read back equal. Raises `BusTimeoutError` if they never do."""
        for _ in range(SETUP_MAX_ATTEMPTS if values else 0):
            self.send(register, values)
            if self.read(list(values), register) == [list(values.values())]:
                return
        if values:
            raise BusTimeoutError
