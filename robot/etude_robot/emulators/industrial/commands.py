"""The real-time loop and the standard input commands that both industrial emulators share."""

import selectors
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from etude_core.errors import EtudeError
from etude_robot.drivers.industrial.driver_process import request_real_time_priority
from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.commands import (
    CommandInterpreter,
    ReplyCallback,
    StdinCommandReader,
    parse_choice,
    parse_number,
    stdin_command,
)
from etude_robot.emulators.industrial.scripted_operator import ScriptedOperator
from etude_robot.emulators.industrial.simulation import PeakRateTracker, WorkcellSimulation
from etude_robot.emulators.industrial.tasks import READY_WAYPOINT, TASKS, Waypoint


class EmulatedController(Protocol):
    """The interface of an emulated arm's controller."""

    period_s: float
    estop_pressed: bool
    pendant_enabled: bool
    alarm_history: list[str]  # since the last `forget`
    command_peaks: PeakRateTracker

    def run_cycle(self) -> None:
        """Advance by `period_s`, and update the simulation's setpoint."""


class WorkcellCommands(CommandInterpreter):
    def __init__(
        self,
        simulation: WorkcellSimulation,
        controller: EmulatedController,
        operator: ScriptedOperator,
        cameras: SceneCameras,
    ) -> None:
        super().__init__(cameras)
        self._simulation = simulation
        self._controller = controller
        self._operator = operator

    @stdin_command("status", ": the task's success label, the true pose (mm, degrees), the alarms, and the extrema")
    def get_status(self) -> dict[str, object]:
        simulation = self._simulation
        return {
            "task": simulation.task,
            "succeeded": simulation.succeeded,
            "demonstrating": self._operator.is_busy,
            "joints": simulation.joint_positions.tolist(),
            "tip": simulation.tcp_position.tolist(),
            "speed": simulation.tcp_speed,
            "opening": 1000 * simulation.gripper_width_m,
            "force": float(np.linalg.norm(simulation.force)),
            "alarms": self._controller.alarm_history,
            "lowest": simulation.min_tcp_position.tolist(),
            "highest": simulation.max_tcp_position.tolist(),
            "top_speed": simulation.peak_tcp_speed,
            "top_force": simulation.peak_force,
            "top_rates": (np.zeros((3, 1)) + self._controller.command_peaks.peak_rates).max(1).tolist(),
        }

    @stdin_command("forget", ": reset the extrema and the list of alarms")
    def reset_extrema(self) -> None:
        self._simulation.reset_extrema()
        self._controller.alarm_history = []
        self._controller.command_peaks.peak_rates = 0.0

    @stdin_command("task", "NAME [SEED]: select the task, and sample its layout and lighting")
    def reset_task(self, name: str, seed: str = "0") -> dict[str, object]:
        episode_seed = int(parse_number(seed, 0, 1e9))
        self._simulation.reset_scene(parse_choice(name, TASKS), episode_seed)
        self._cameras.select_lighting(seed=episode_seed)
        self._operator.follow_waypoints([])
        return {"instruction": TASKS[name].instruction}

    @stdin_command("ready", ": move to the ready pose with the SpaceMouse")
    def move_to_ready_pose(self) -> None:
        self._operator.follow_waypoints([READY_WAYPOINT])

    @stdin_command("demonstrate", ": run the task's script on the SpaceMouse")
    def start_demonstration(self) -> None:
        self._operator.follow_waypoints(TASKS[self._simulation.task].make_waypoints(self._simulation.object_states))

    @stdin_command("move", "X Y Z: move the tool with the SpaceMouse (mm from the table's center)")
    def move_tool(self, x: str, y: str, z: str) -> None:
        position_mm = parse_number(x, -999, 999), parse_number(y, -999, 999), parse_number(z, -999, 999)
        self._operator.follow_waypoints([Waypoint(position_mm, gripper_closed=self._simulation.grip > 0.3)])

    @stdin_command(
        "push", "held|released and up to six fractions from -1 to 1: set the SpaceMouse's left button and deflection"
    )
    def set_deflection(self, button: str, *fractions: str) -> None:
        self._operator.follow_waypoints([])
        deflection = [*(parse_number(fraction, -1, 1) for fraction in fractions), *[0.0] * 6][:6]
        self._operator.send_deflection(np.array(deflection), parse_choice(button, ("held", "released")) == "held")

    @stdin_command("estop", "on|off: press or release the emergency stop")
    def set_estop(self, state: str) -> None:
        self._controller.estop_pressed = parse_choice(state, ("on", "off")) == "on"

    @stdin_command("pendant", "on|off: enable the teach pendant, or manual mode")
    def set_pendant(self, state: str) -> None:
        self._controller.pendant_enabled = parse_choice(state, ("on", "off")) == "on"

    @stdin_command("jog", "and every joint's angle in degrees: set the joint angles, while the pendant is on")
    def jog_joints(self, *degrees: str) -> None:
        joint_count = len(self._simulation.joint_positions)
        if not self._controller.pendant_enabled:
            raise EtudeError("jog needs `pendant on`")
        if len(degrees) != joint_count:
            raise EtudeError(f"jog needs {joint_count} angles, but got {len(degrees)}")
        self._simulation.set_joint_positions(np.array([parse_number(angle, -360, 360) for angle in degrees]))


def run_emulator_loop(
    simulation: WorkcellSimulation,
    controller: EmulatedController,
    operator: ScriptedOperator,
    cameras: SceneCameras,
    selector: selectors.BaseSelector,
    commands: CommandInterpreter,
    emit_reply: ReplyCallback,
) -> None:
    """Run while the cameras do. The `data` of each key in `selector` is the callback that reads its socket."""
    command_reader = StdinCommandReader(commands, emit_reply)
    next_cycle_time = time.monotonic()
    selector.register(0, selectors.EVENT_READ, command_reader.read_commands)
    request_real_time_priority()  # a real controller's cycle does not depend on this computer's load
    while cameras.thread.is_alive():
        # Pending input is read before each cycle, so that the emulator's own delay makes no command late.
        is_cycle_due = time.monotonic() >= next_cycle_time
        for key, _ in selector.select(next_cycle_time - time.monotonic()):
            read_callback: Callable[[], None] = key.data
            read_callback()
            if key.fd == 0 and not command_reader.file_descriptors:
                selector.unregister(0)
        if is_cycle_due:
            now = time.monotonic()
            controller.run_cycle()
            simulation.step(controller.period_s)
            operator.step(now)
            cameras.physics_states.append((now, simulation.data.qpos.copy()))
            next_cycle_time = max(next_cycle_time + controller.period_s, now + controller.period_s / 2)
