"""Starts and drives the industrial emulators, for tests and benchmarks."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tomlkit

from etude.cli.main import main
from etude.services.launcher import ServiceProcesses, launch_services
from etude.services.rpc_clients import ServiceClients
from etude_core.config.rig_config import load_rig_config
from etude_core.schema.episode_records import ModeCommand, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Heartbeat, Hello, Message, Ready, RobotStatus, ServiceRole
from etude_robot.drivers.fanuc.j3_coupling import from_controller_angles
from etude_robot.drivers.flexiv.rdk_backend import RdkBackend, load_sdk
from etude_robot.drivers.industrial.workcell import make_workcell
from tests.support.cli_driver import DEFAULT_TIMEOUT_S, CliDriver, EmulatorProcess, start_emulator, wait_until

IMAGE_SIZE_PX = (128, 96)


def update_rig_config(root: Path, **settings: object) -> None:
    """Set keys of the rig file. `cell__fenced` is `fenced` in `[cell]`, and None deletes a key."""
    document = tomlkit.parse((root / "rig.toml").read_text())
    for name, value in settings.items():
        *tables, key = name.split("__")
        table: Any = document
        for table_name in tables:
            table = table[table_name]
        table.pop(key) if value is None else table.update({key: value})
    (root / "rig.toml").write_text(tomlkit.dumps(document))


def initialize_workspace(root: Path, rig: str, **settings: object) -> Workspace:
    """Run `etude init RIG` in `root`, and apply `settings` as `update_rig_config` does."""
    with contextlib.redirect_stdout(None):
        main(["init", rig, "--workspace", str(root)])
    update_rig_config(root, **settings)
    return Workspace(root)


@contextlib.contextmanager
def start_workcell_emulator(root: Path, kind: str, *options: str, **settings: object) -> Iterator[EmulatorProcess]:
    """Create a workspace in `root`, and run its emulator on free ports."""
    initialize_workspace(
        root,
        f"{kind}-emulated",
        cameras__front__width=IMAGE_SIZE_PX[0],
        cameras__front__height=IMAGE_SIZE_PX[1],
        **settings,
    )
    with start_emulator(
        root, IMAGE_SIZE_PX, kind, *options, *(("--ports", "0", "0") if kind == "fanuc" else ())
    ) as rig:
        if kind == "fanuc":
            update_rig_config(root, fanuc__stream_port=rig.ports["stream_port"], fanuc__rmi_port=rig.ports["rmi_port"])
        yield rig


def wait_until_stationary(rig: EmulatorProcess) -> dict[str, Any]:
    """Return the emulator's status once the TCP has been slower than 0.5 mm/s for 0.3 s."""
    last_motion_time = time.monotonic()

    def is_stationary() -> bool:
        nonlocal last_motion_time
        last_motion_time = time.monotonic() if rig("status")["speed"] > 0.5 else last_motion_time
        return time.monotonic() - last_motion_time > 0.3

    wait_until(is_stationary)
    return rig("status")


class FakeConsole:
    """The minimal console that a robot process needs: it sends heartbeats while it waits, and commands."""

    def __init__(self, services: ServiceProcesses) -> None:
        self.processes = services.processes
        self.heartbeat_enabled = True
        self.status: RobotStatus | None = None
        self.stop_reasons: list[str] = []
        self.clients = ServiceClients(services, self._handle_event, self._send_heartbeat)
        self.clients.restartable_roles = tuple(services.processes)
        spec = self.clients.call("robot", Hello(), Ready).robot
        assert spec
        self.spec = spec

    def _handle_event(self, event: Message) -> None:
        if isinstance(event, RobotStatus):
            self.status = event
            self.stop_reasons += [event.stop_reason] * bool(
                event.stop_reason and [event.stop_reason] != self.stop_reasons[-1:]
            )

    def _send_heartbeat(self) -> None:
        if self.heartbeat_enabled:
            self.clients.send_message("robot", Heartbeat())

    def wait_until(self, condition: Callable[[], object], timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        deadline = time.monotonic() + timeout_s
        self.clients.wait_until(lambda: condition() or time.monotonic() > deadline)
        if time.monotonic() > deadline:
            raise TimeoutError(self.stop_reasons)

    def run_event_loop(self, duration_s: float) -> None:
        end = time.monotonic() + duration_s
        self.clients.wait_until(lambda: time.monotonic() > end)

    def clear_fault(self) -> None:
        """Clear any fault and resume, as the operator's Enter does."""
        self.status = None
        self.wait_until(lambda: self.status)
        self.clients.wait_for_reply("robot", ModeCommand("clear"))
        self.wait_until(lambda: self.status and not self.status.clearable)
        self.clients.wait_for_reply("robot", ModeCommand("resume"))

    def start_random_episode(self, duration_s: float) -> list[Message]:
        """Start an episode of the random policy. The returned list later receives the episode's summary."""
        replies: list[Message] = []
        start = StartCommand(Instruction.parse("wander"), "evaluation", "random", round(duration_s * self.spec.rate_hz))
        self.clients.send_request("robot", start, replies.append)
        return replies


@contextlib.contextmanager
def launch_with_random_policy(workspace: Workspace) -> Iterator[FakeConsole]:
    """Launch the real robot process, with the random policy as its policy server."""
    modules: dict[ServiceRole, str] = {"policy": "tests.support.fakes.random_policy", "robot": "etude_robot"}
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path), launch_services(workspace, "cpu", modules) as services:
        console = FakeConsole(services)
        with contextlib.closing(console.clients):
            console.clients.call("policy", Hello(), Ready)
            console.clear_fault()
            yield console


def get_collision_free_z_range(kind: str) -> list[float]:
    """Return the z limits in mm of a workspace box in which random actions cause no collision."""
    return [-260, -100] if kind == "fanuc" else [70, 230]


def start_teleoperation(operator: CliDriver, kind: str) -> None:
    if kind == "flexiv":
        operator.confirm_prompt("clear the fault")
    operator.confirm_prompt("follow you")
    operator.wait_for_event("prompt", "You are driving")


def stream_with_fanuc_ucl(duration_s: float) -> tuple[list[float], Any]:
    """Move every joint with fanuc_ucl, on the standard port. Return the goal in degrees and the client's stats."""
    import fanuc_ucl

    joint_format = fanuc_ucl.JointFormat.FanucDeg, fanuc_ucl.JointTemplate.SIX
    client = fanuc_ucl.stmo.StreamMotionDriver("127.0.0.1", 7)
    client.connect()
    try:
        client.start()
        states: list[Any] = []

        def poll_states() -> bool:
            states.extend(client.pull_states())
            return bool(states)

        wait_until(poll_states)
        start = np.array(states[-1].joints(*joint_format)[:6])
        displacements = duration_s * np.array([4, -3, 2, 5, -4, 6])
        time_fraction = np.clip(np.arange(0, duration_s + 0.2, 0.008) / duration_s, 0, 1)
        path = start + np.outer(np.polyval([6, -15, 10, 0, 0, 0], time_fraction), displacements)  # minimum jerk
        motion = [fanuc_ucl.stmo.MotionCommandPacket.try_from_joints(*joint_format, point) for point in path.tolist()]
        motion[-1].set_last_command(True)
        client.command_motion(motion).wait_timeout(DEFAULT_TIMEOUT_S)
        return from_controller_angles(path[-1], j3_from_horizon=True).tolist(), client.stats()
    finally:
        client.disconnect()


def record_sdk_calls(root: Path, sdk_version: str) -> list[tuple[dict[str, Any], Any]]:
    """Return one SDK call of each signature that the driver makes in start-up, motion, a fault and shutdown."""
    with start_workcell_emulator(root, "flexiv", "--sdk", sdk_version, flexiv__interface="127.0.0.1") as rig:
        for control in ("position", "impedance", "cartesian"):
            update_rig_config(root, flexiv__control=control)
            settings = load_rig_config(root / "rig.toml")
            with contextlib.closing(
                RdkBackend(settings, make_workcell(settings), load_sdk(settings.flexiv, root))
            ) as backend:
                backend.connect()
                if control == "position":
                    rig("alarm")
                    assert backend.run_cycle().fault
                backend.enable_motion(clear_faults=True)
                backend.set_target(backend.run_cycle().joints + 0.2, 50)
                while backend.is_moving:
                    assert not backend.run_cycle().fault
        return rig("calls")["calls"]
