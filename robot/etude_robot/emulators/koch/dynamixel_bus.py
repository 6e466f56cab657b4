"""A bus of servos behind a pseudo-terminal. It speaks Dynamixel protocol 2.0, with real transmission times."""

import contextlib
import fcntl
import itertools
import os
import random
import struct
import time
import tty
from collections import deque
from pathlib import Path

from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.emulators.koch.dynamixel_servo import EmulatedServo

PACKET_HEADER = b"\xff\xff\xfd\x00"
BROADCAST_ID = 0xFE
PING = 1
READ = 2
WRITE = 3
REBOOT = 8
STATUS = 0x55
SYNC_READ = 0x82
SYNC_WRITE = 0x83
FAST_SYNC_READ = 0x8A
INSTRUCTION_ERROR = 2
CRC_ERROR = 3
MAX_PACKET_LENGTH_BYTES = 1024
_TCGETS2 = 0x802C542A  # Linux's ioctl that gives a terminal's speed as a number


def _compute_byte_crc(byte: int) -> int:
    value = byte << 8
    for _ in range(8):
        value = (value << 1 ^ (0x8005 if value & 0x8000 else 0)) & 0xFFFF
    return value


_CRC_TABLE = [_compute_byte_crc(byte) for byte in range(256)]


def compute_crc(data: bytes, value: int = 0) -> int:
    """Return the CRC-16 of `data`, continuing from `value`."""
    for byte in data:
        value = (value << 8 & 0xFFFF) ^ _CRC_TABLE[value >> 8 ^ byte]
    return value


def _encode_status(servo: EmulatedServo, error: int, data: bytes = b"", sender_id: int | None = None) -> bytes:
    body = (bytes([STATUS, error | servo.alert_bit]) + data).replace(b"\xff\xff\xfd", b"\xff\xff\xfd\xfd")
    packet = PACKET_HEADER + struct.pack("<BH", servo[reg.ID] if sender_id is None else sender_id, len(body) + 2) + body
    return packet + struct.pack("<H", compute_crc(packet))


class EmulatedBus:
    def __init__(self, symlink_path: Path, servos: list[EmulatedServo]) -> None:
        self.symlink_path = symlink_path
        self.servos = servos
        self.packet_loss_probability = 0.0  # in each direction
        self.master_fd: int | None = None
        self._random = random.Random(symlink_path.name)
        self._pending_replies: deque[tuple[float, bytes]] = deque()
        self._bus_idle_time = 0.0
        self.connect_port()

    def connect_port(self) -> None:
        if self.master_fd is None:
            self.master_fd, self._slave_fd = os.openpty()
            tty.setraw(self._slave_fd)
            os.set_blocking(self.master_fd, False)
            self.symlink_path.symlink_to(os.ttyname(self._slave_fd))
            self._receive_buffer = b""

    def disconnect_port(self) -> None:
        """Remove the port, as unplugging the USB cable does. The servos keep their power."""
        if self.master_fd is not None:
            self.symlink_path.unlink()
            os.close(self.master_fd)
            os.close(self._slave_fd)
            self.master_fd = None
            self._pending_replies.clear()

    @property
    def next_reply_time(self) -> float:
        return self._pending_replies[0][0] if self._pending_replies else float("inf")

    def send_due_replies(self) -> None:
        while self.master_fd is not None and self.next_reply_time <= time.monotonic():
            with contextlib.suppress(BlockingIOError):
                os.write(self.master_fd, self._pending_replies.popleft()[1])

    def receive_packets(self, master_fd: int) -> None:
        """Read from `master_fd`, and schedule the replies to each complete packet."""
        self._receive_buffer += os.read(master_fd, 4096)
        now = time.monotonic()
        baud_rate = struct.unpack_from("I", fcntl.ioctl(master_fd, _TCGETS2, bytes(44)), 40)[0] or 1
        while (start := self._receive_buffer.find(PACKET_HEADER)) >= 0 and len(self._receive_buffer) >= start + 7:
            length = struct.unpack_from("<H", self._receive_buffer, start + 5)[0]
            if not 3 <= length <= MAX_PACKET_LENGTH_BYTES:
                self._receive_buffer = self._receive_buffer[start + 1 :]
                continue
            if len(self._receive_buffer) < start + 7 + length:
                return
            packet = self._receive_buffer[start : start + 7 + length]
            self._receive_buffer = self._receive_buffer[start + 7 + length :]
            self._bus_idle_time = max(now, self._bus_idle_time) + 10 * len(packet) / baud_rate
            if self._random.random() < self.packet_loss_probability:
                continue
            receivers = [servo for servo in self.servos if servo.accept_packet(baud_rate, now)]
            for servo, reply in self._handle_packet(packet, receivers):
                self._bus_idle_time += 2e-6 * servo[reg.RETURN_DELAY_TIME] + 10 * len(reply) / baud_rate
                if self._random.random() >= self.packet_loss_probability:
                    self._pending_replies.append((self._bus_idle_time, reply))
        self._receive_buffer = self._receive_buffer[-MAX_PACKET_LENGTH_BYTES:]

    def _handle_packet(self, packet: bytes, receivers: list[EmulatedServo]) -> list[tuple[EmulatedServo, bytes]]:
        """Execute the instruction in `packet`, and return each reply with the servo that sends it."""
        target_id = packet[4]
        body = packet[7:-2].replace(b"\xff\xff\xfd\xfd", b"\xff\xff\xfd")
        servos_by_id = {servo.control_table[reg.ID.address]: servo for servo in receivers}
        addressed = (
            receivers if target_id == BROADCAST_ID else [servos_by_id[target_id]] if target_id in servos_by_id else []
        )
        instruction = body[0]
        address, size = struct.unpack("<HH", body[1:5].ljust(4, b"\0"))
        if compute_crc(packet[:-2]) != int.from_bytes(packet[-2:], "little"):
            return [(servo, _encode_status(servo, CRC_ERROR)) for servo in addressed if target_id != BROADCAST_ID]

        if instruction == PING:
            return [
                (servo, _encode_status(servo, 0, bytes(servo.control_table[:2] + servo.control_table[6:7])))
                for servo in addressed
            ]
        if instruction == SYNC_WRITE and target_id == BROADCAST_ID:
            for offset in range(5, len(body), size + 1):
                if body[offset] in servos_by_id:
                    servos_by_id[body[offset]].write(address, body[offset + 1 : offset + 1 + size])
            return []
        if (
            instruction in (SYNC_READ, FAST_SYNC_READ)
            and target_id == BROADCAST_ID
            and size <= MAX_PACKET_LENGTH_BYTES // 8
        ):
            # Each servo waits for the one before it, so none answers after a silent one.
            responding_ids = itertools.takewhile(servos_by_id.__contains__, body[5 : 5 + 253])
            responders = [servos_by_id[servo_id] for servo_id in responding_ids]
            if instruction == SYNC_READ:
                return [(servo, _encode_status(servo, *servo.read(address, size))) for servo in responders]
            return (
                [(responders[0], self._encode_fast_status(responders, len(body) - 5, address, size))]
                if responders
                else []
            )

        replies = []
        for servo in addressed:
            if instruction == READ:
                reply = _encode_status(servo, *servo.read(address, min(size, MAX_PACKET_LENGTH_BYTES)))
            elif instruction == WRITE:
                reply = _encode_status(servo, servo.write(address, body[3:]), sender_id=target_id)
            elif instruction == REBOOT:
                reply = _encode_status(servo, 0)
                servo.reboot()
            else:
                reply = _encode_status(servo, INSTRUCTION_ERROR)
            replies.append((servo, reply))
        return [] if target_id == BROADCAST_ID else replies

    @staticmethod
    def _encode_fast_status(responders: list[EmulatedServo], requested_count: int, address: int, size: int) -> bytes:
        """Return one packet without byte stuffing, to which each servo appends its block and the running CRC."""
        packet = PACKET_HEADER + struct.pack("<BHB", BROADCAST_ID, 1 + requested_count * (size + 4), STATUS)
        crc = compute_crc(packet)
        for servo in responders:
            error, data = servo.read(address, size)
            block = bytes([error | servo.alert_bit, servo.control_table[reg.ID.address]]) + data
            crc = compute_crc(block, crc)
            packet += block + (crc_bytes := struct.pack("<H", crc))
            crc = compute_crc(crc_bytes, crc)
        return packet
