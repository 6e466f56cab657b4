"""Runs the Koch emulator in real time. One thread serves the buses and steps the physics, and another renders."""

import select
import time
from pathlib import Path

from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.commands import ReplyCallback, StdinCommandReader
from etude_robot.emulators.common.device_directory import open_device_directory
from etude_robot.emulators.koch.commands import KochCommands
from etude_robot.emulators.koch.dynamixel_bus import EmulatedBus
from etude_robot.emulators.koch.initial_state import ARM_NAMES, make_calibration
from etude_robot.emulators.koch.physics import PHYSICS_PERIOD_S
from etude_robot.emulators.koch.simulation import KochSimulation

MAX_PHYSICS_BACKLOG_S = 0.1  # beyond which an overloaded emulator skips steps


def _run_event_loop(
    simulation: KochSimulation, buses: list[EmulatedBus], cameras: SceneCameras, command_reader: StdinCommandReader
) -> None:
    next_step_time = time.monotonic()
    while cameras.thread.is_alive():
        buses_by_fd = {bus.master_fd: bus for bus in buses if bus.master_fd is not None}
        timeout_s = min(next_step_time, *(bus.next_reply_time for bus in buses)) - time.monotonic()
        readable = select.select([*buses_by_fd, *command_reader.file_descriptors], [], [], max(0, timeout_s))[0]
        for file_descriptor in readable:
            if file_descriptor in buses_by_fd:
                buses_by_fd[file_descriptor].receive_packets(file_descriptor)
        for bus in buses:
            bus.send_due_replies()
        if 0 in readable:
            command_reader.read_commands()
        elif (now := time.monotonic()) >= next_step_time:
            simulation.step(next_step_time)
            cameras.physics_states.append((next_step_time, simulation.data.qpos.copy()))
            next_step_time = max(next_step_time + PHYSICS_PERIOD_S, now - MAX_PHYSICS_BACKLOG_S)


def run_emulator(symlink_path: Path | None, width: int, height: int, emit_reply: ReplyCallback) -> None:
    """Run until interrupted. `symlink_path` links to the directory of ports, cameras and calibration files."""
    simulation = KochSimulation(width, height)
    with open_device_directory(simulation.model, simulation.data, symlink_path) as (directory, cameras):
        buses = {arm: EmulatedBus(directory / arm, simulation.servos[arm]) for arm in ARM_NAMES}
        for arm in ARM_NAMES:
            make_calibration(arm).save(directory / f"{arm}.json")
        emit_reply(
            {
                **{arm: str(directory / arm) for arm in ARM_NAMES},
                "cameras": cameras.socket_paths,
                "calibration": str(directory),
            }
        )
        command_reader = StdinCommandReader(KochCommands(simulation, buses, cameras), emit_reply)
        _run_event_loop(simulation, list(buses.values()), cameras, command_reader)
