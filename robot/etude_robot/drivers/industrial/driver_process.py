"""The driver process. It serves the arm's controller in real time, latches faults, and brakes if commands stop."""

import contextlib
import gc
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from etude_core.errors import EtudeError
from etude_robot.drivers.industrial.backend import (
    MAX_PACKET_BYTES,
    BackendSample,
    DriverReport,
    DriverSetup,
    JointCommand,
    MotionBackend,
)
from etude_robot.drivers.industrial.workcell import make_workcell, require_box

HEARTBEAT_TIMEOUT_S = 0.3  # slightly longer than the stall at which the control loop holds by itself
REAL_TIME_PRIORITY = 50
CLEARING_FAULT_MESSAGE = "The fault is being cleared."


def request_real_time_priority() -> None:
    """Give the calling thread SCHED_FIFO priority if the user has the permission, which `etude doctor` checks."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(REAL_TIME_PRIORITY))


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, EtudeError) else f"The link to the arm failed ({error}); check its cable."


class DriverLoop:
    """Executes the commands from `connection` on `backend`, and reports each cycle's measurements."""

    def __init__(self, backend: MotionBackend, connection: socket.socket) -> None:
        self.stopping = False
        self._backend = backend
        self._connection = connection
        self._latched_fault: str | None = None
        self._active_fault: str | None = None
        self._motion_command_time: float | None = None  # of the last command, if it commanded motion
        self._sample: BackendSample = backend.run_cycle()
        self._command_decoder = msgspec.msgpack.Decoder(JointCommand)

    def run(self, enable_motion: bool) -> None:
        """Run cycles until `stopping` is set and the arm is at rest. Without `enable_motion`, only read the arm."""
        if enable_motion:
            self._enable_motion(clear_faults=False)
        while not self.stopping or self._backend.is_moving:
            self._run_backend_cycle()
            self._send_report(self._latched_fault)
            self._execute_commands()

    def _enable_motion(self, clear_faults: bool) -> None:
        try:
            self._backend.enable_motion(clear_faults)
            self._latched_fault = None
        except (EtudeError, OSError) as error:
            self._latched_fault = _format_error(error)

    def _latch_fault(self, fault: str) -> None:
        self._latched_fault = fault
        self._motion_command_time = None
        self._backend.stop_motion()

    def _run_backend_cycle(self) -> None:
        try:
            self._sample = self._backend.run_cycle()
            fault = self._sample.fault
        except (EtudeError, OSError) as error:
            fault = _format_error(error)
            time.sleep(0.02)
        if fault and (not self._latched_fault or fault != self._active_fault):
            self._latch_fault(fault)
        self._active_fault = fault

    def _send_report(self, fault: str | None) -> None:
        sample = self._sample
        report = DriverReport(
            time=sample.time, joints=tuple(sample.joints.tolist()), grip=sample.grip, wrench=sample.wrench, fault=fault
        )
        with contextlib.suppress(
            OSError
        ):  # a full socket is a stalled reader, and a closed one shows in `_receive_commands`
            self._connection.send(msgspec.msgpack.encode(report), socket.MSG_DONTWAIT)

    def _receive_commands(self) -> list[JointCommand]:
        commands = []
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while packet := self._connection.recv(MAX_PACKET_BYTES, socket.MSG_DONTWAIT):
                    commands.append(self._command_decoder.decode(packet))
            self.stopping = True
        return commands

    def _execute_commands(self) -> None:
        commands = self._receive_commands()
        now = time.monotonic()
        fresh_commands = [command for command in commands if now - command.time < HEARTBEAT_TIMEOUT_S]
        if self.stopping:
            self._backend.stop_motion()
        elif self._motion_command_time and now - self._motion_command_time > HEARTBEAT_TIMEOUT_S and not fresh_commands:
            self._latch_fault(f"The robot process sent no command for {HEARTBEAT_TIMEOUT_S} s, so the driver braked.")
        elif self._latched_fault and any(command.clear_fault for command in commands) and not self._backend.is_moving:
            self._send_report(CLEARING_FAULT_MESSAGE)
            self._enable_motion(clear_faults=True)
            self._receive_commands()  # discard the commands that arrived during the reset
        elif fresh_commands and not self._latched_fault:
            if (command := fresh_commands[-1]).joints:
                self._backend.set_target(np.array(command.joints), command.grip)
            elif self._motion_command_time:
                self._backend.stop_motion()
            self._motion_command_time = command.time if command.joints else None


def _make_backend(setup: DriverSetup) -> MotionBackend:
    config = setup.rig_config
    if setup.enable_motion:
        require_box(config)
    if config.kind == "flexiv":
        from etude_robot.drivers.flexiv.rdk_backend import RdkBackend, load_sdk

        return RdkBackend(config, make_workcell(config), load_sdk(config.flexiv, Path(setup.workspace_root)))
    from etude_robot.drivers.fanuc.rmi_backend import RmiBackend
    from etude_robot.drivers.fanuc.stream_motion_backend import StreamMotionBackend

    return (RmiBackend if config.fanuc.motion == "rmi" else StreamMotionBackend)(config, make_workcell(config))


def main() -> None:
    """Run the driver on the socket that is its standard input.

    It receives a `DriverSetup`, and replies with the `WorkcellSpec` or an error message.
    """
    connection = socket.socket(fileno=sys.stdin.fileno())
    setup = msgspec.msgpack.decode(connection.recv(16 * MAX_PACKET_BYTES), type=DriverSetup)
    with contextlib.ExitStack() as stack:
        try:
            backend = stack.enter_context(contextlib.closing(_make_backend(setup)))
            backend.connect()
            driver = DriverLoop(backend, connection)
        except (EtudeError, OSError) as error:
            connection.send(msgspec.msgpack.encode(_format_error(error)))
            return
        connection.send(msgspec.msgpack.encode(backend.workcell))
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: setattr(driver, "stopping", True))
        gc.freeze()
        request_real_time_priority()
        driver.run(setup.enable_motion)


if __name__ == "__main__":
    main()
