"""Emulates an SO-101's six Feetech STS3215 servos at the packet level, behind a pseudo-terminal."""

import os
import select
import threading
import time
import tty

import numpy as np

READ = 0x02
WRITE = 0x03
SYNC_READ = 0x82
SYNC_WRITE = 0x83

# Control table addresses.
MODEL = 3
ID = 5
MAX_POSITION = 11
TORQUE = 40
GOAL = 42
POSITION = 56

MAX_SPEED = 3000  # position units per second


def _make_status_packet(servo_id: int, data: bytes = b"") -> bytes:
    body = bytes([servo_id, len(data) + 2, 0]) + data
    return b"\xff\xff" + body + bytes([~sum(body) & 0xFF])


class FeetechEmulator:
    """The servos start with the torque off, and with stale goal positions far from `position`."""

    def __init__(self, position: int = 2047) -> None:
        self._memory = np.zeros((7, 256), np.uint8)  # by ID
        self._memory[:, ID] = range(7)
        self._get_register(MODEL)[:] = 777
        self._get_register(MAX_POSITION)[:] = 4095
        self._get_register(GOAL)[:] = 1000
        self.positions = np.full(6, float(position))
        self.goals: list[tuple[float, np.ndarray]] = []  # the time and the values of each sync write
        self.torque_off_count = 0
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port = os.ttyname(self._slave)
        threading.Thread(target=self._serve, daemon=True).start()

    def _get_register(self, address: int) -> np.ndarray:
        return self._memory[1:, address : address + 2].view("<u2")[:, 0]

    @property
    def is_torque_on(self) -> bool:
        """Whether all servos have their torque enabled."""
        return bool(self._memory[1:, TORQUE].all())

    def _write(self, servo_id: int, address: int, data: bytes) -> None:
        was_torque_on = self.is_torque_on
        self._memory[servo_id, address : address + len(data)] = list(data)
        self.torque_off_count += was_torque_on and not self.is_torque_on

    def _handle_instruction(self, servo_id: int, instruction: int, parameters: bytes) -> bytes:
        def read_registers(read_id: int) -> bytes:
            return _make_status_packet(
                read_id, self._memory[read_id, parameters[0] : parameters[0] + parameters[1]].tobytes()
            )

        if instruction == SYNC_READ:
            return b"".join(map(read_registers, parameters[2:]))
        if instruction == SYNC_WRITE:
            for offset in range(2, len(parameters), parameters[1] + 1):
                self._write(parameters[offset], parameters[0], parameters[offset + 1 : offset + 1 + parameters[1]])
            if parameters[0] == GOAL:
                self.goals.append((time.monotonic(), self._get_register(GOAL).astype(float)))
            return b""
        if instruction == WRITE:
            self._write(servo_id, parameters[0], parameters[1:])
        return read_registers(servo_id) if instruction == READ else _make_status_packet(servo_id)

    def _serve(self) -> None:
        buffer = b""
        last_update_time = time.monotonic()
        while True:
            if select.select([self._master], [], [], 0.005)[0]:
                buffer += os.read(self._master, 4096)
            max_step = MAX_SPEED * (time.monotonic() - last_update_time)
            last_update_time = time.monotonic()
            self.positions += (
                np.clip(self._get_register(GOAL) - self.positions, -max_step, max_step) * self._memory[1:, TORQUE]
            )
            self._get_register(POSITION)[:] = np.rint(self.positions)
            while len(buffer) > 3 and len(buffer) >= (end := 4 + buffer[3]):
                os.write(self._master, self._handle_instruction(buffer[2], buffer[4], buffer[5 : end - 1]))
                buffer = buffer[end:]
