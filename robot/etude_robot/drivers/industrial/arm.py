"""An industrial arm as an `Arm`: the robot process's end of the connection to the driver process."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import msgspec
import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import WorkcellSpec
from etude_core.storage.workspace import Workspace
from etude_robot.control.interpolation_buffer import InterpolationBuffer
from etude_robot.drivers.industrial.backend import MAX_PACKET_BYTES, DriverReport, DriverSetup, JointCommand
from etude_robot.drivers.industrial.kinematic_models import KINEMATIC_MODELS
from etude_robot.drivers.industrial.kinematics import Kinematics
from etude_robot.drivers.industrial.workcell import (
    POSE_AXES,
    WRENCH_AXES,
    get_joint_names,
    get_state_names,
    make_action_space,
)
from etude_robot.interfaces import ArmReading

DRIVER_EXITED_MESSAGE = "The arm's driver process has died; see logs/driver.log, and run the command again."


class IndustrialArm:
    """Starts the driver process, and exchanges commands and reports with it without blocking."""

    def __init__(self, workspace: Workspace, rig_config: RigConfig, enable_motion: bool = True) -> None:
        """Connect to the arm, or raise `EtudeError`. Without `enable_motion`, the arm is only read."""
        self.grip = 0.0  # the last commanded value, from 0 (open) to 100
        self._history = InterpolationBuffer()  # of the joints, the grip and the wrench
        self._fault: str | None = None
        self._sent_this_tick = False
        self._connection, driver_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        workspace.log_directory.mkdir(exist_ok=True)
        with driver_socket, (workspace.log_directory / "driver.log").open("ab") as log_file:
            # So that a signal to this process group cannot interrupt braking.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "etude_robot.drivers.industrial.driver_process"],
                stdin=driver_socket.fileno(),
                stdout=log_file,
                stderr=log_file,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self._connection.send(msgspec.msgpack.encode(DriverSetup(rig_config, str(workspace.root), enable_motion)))
        reply = self._connection.recv(MAX_PACKET_BYTES)
        workcell = msgspec.msgpack.decode(reply, type=WorkcellSpec | str) if reply else DRIVER_EXITED_MESSAGE
        if isinstance(workcell, str) or not self._receive_report():
            self.close()
            raise EtudeError(workcell if isinstance(workcell, str) else DRIVER_EXITED_MESSAGE)
        self.workcell: WorkcellSpec = workcell
        self.action_space = make_action_space(rig_config, workcell)
        self.state_names = get_state_names(workcell, self.action_space)
        sample_names = (*POSE_AXES, *get_joint_names(workcell), "grip", *WRENCH_AXES)
        self._state_indices = [sample_names.index(name) for name in self.state_names]
        self._kinematics = Kinematics(KINEMATIC_MODELS[workcell.model], workcell.tcp_offset)
        threading.Thread(target=self._receive_reports, name="arm", daemon=True).start()

    def _receive_report(self) -> bool:
        with contextlib.suppress(OSError):
            if packet := self._connection.recv(MAX_PACKET_BYTES):
                report = msgspec.msgpack.decode(packet, type=DriverReport)
                grip = self.grip if report.grip is None else report.grip
                if not self._history or report.time > self._history.latest_sample[0]:
                    self._history.add_sample(report.time, np.array([*report.joints, grip, *report.wrench]))
                self._fault = report.fault
                return True
        return False

    def _receive_reports(self) -> None:
        while self._receive_report():
            pass
        self._fault = DRIVER_EXITED_MESSAGE

    def _send_command(self, command: JointCommand) -> None:
        with contextlib.suppress(OSError):  # a stalled or dead driver is detected from its reports
            self._connection.send(msgspec.msgpack.encode(command), socket.MSG_DONTWAIT)

    def _make_state(self, sample: np.ndarray) -> np.ndarray:
        return np.append(self._kinematics.compute_tcp_pose(sample[: len(self.workcell.joint_low)]), sample)[
            self._state_indices
        ]

    def read(self) -> ArmReading:
        """Return the latest state.

        Call it at the start of each tick: if the previous tick sent no action, it commands the arm to brake.
        """
        if not self._sent_this_tick:
            self._send_command(JointCommand(time.monotonic()))
        fault = self._fault
        self._sent_this_tick = False
        sample_time, sample = self._history.latest_sample
        return ArmReading(
            self._make_state(sample), sample_time, fault, clearable=fault not in (None, DRIVER_EXITED_MESSAGE)
        )

    def get_state_at(self, time: float) -> np.ndarray:
        """Return the state [state_dim] at the monotonic `time` in seconds."""
        return self._make_state(self._history.interpolate_at(time))

    def send(self, action: np.ndarray) -> None:
        """Command the grip and the joint angles of `action` [action_dim + joints], which ends with the angles."""
        self.grip, *joints = action[len(self.action_space.names) - 1 :].tolist()
        self._sent_this_tick = True
        self._send_command(JointCommand(time.monotonic(), tuple(joints), self.grip))

    def clear_fault(self) -> None:
        """Request that the driver reset its latched fault and the arm's controller. Nothing moves."""
        self._send_command(JointCommand(time.monotonic(), clear_fault=True))

    def disable_torque(self, interrupted: bool) -> bool:
        """Return True, since the brakes hold the arm in any pose."""
        return True

    def close(self) -> None:
        """Disconnect, and block until the driver has stopped and released the arm."""
        self._connection.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        self._connection.close()
