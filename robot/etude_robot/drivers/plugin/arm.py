"""A plugin's joints as an `Arm` or a `Teleoperator`. A thread calls the plugin, so that no tick blocks on it."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.plugins.process import PluginProcess
from etude_core.schema.robot_spec import PositionActionSpace
from etude_robot.control.interpolation_buffer import InterpolationBuffer
from etude_robot.control.safety_filter import MAX_STATE_AGE_S
from etude_robot.drivers.plugin import loader
from etude_robot.interfaces import ArmReading

FAULT_HOLD_TIME_S = 0.5  # a fault is reported for this long after its cause ends, so that no tick misses it
RECOVERY_SPEED_SCALE = 1.5  # times the speed limit, after a target was missed
MAX_TRACKING_LAG_S = 0.5  # travel time at the speed limit by which a joint may lag its target
RANGE_TOLERANCE_FRACTION = 0.25  # of a joint's range, by which it may be found outside it


def make_action_space(rig_config: RigConfig) -> PositionActionSpace:
    """Return the action space of `[joints]`. A joint with `grip` in its name is a gripper axis."""
    low, high, speeds = zip(*rig_config.joints.values(), strict=True)
    gripper_axes = tuple(index for index, name in enumerate(rig_config.joints) if "grip" in name)
    return PositionActionSpace(
        names=tuple(rig_config.joints),
        low=low,
        high=high,
        max_step=tuple(speed / rig_config.rate_hz for speed in speeds),
        gripper_axes=gripper_axes,
    )


class PluginJointDevice:
    """Polls a plugin's positions and sends each target once. States and actions [joints] are in the plugin's units."""

    def __init__(
        self, display_name: str, plugin: PluginProcess, action_space: PositionActionSpace, rate_hz: float
    ) -> None:
        self._display_name = display_name
        self._plugin = plugin
        self._action_space = action_space
        self._period_s = 1 / rate_hz
        self._history = InterpolationBuffer()
        self._plugin_joint_names: list[str] = []  # in the plugin's letter case
        self._pending_targets: deque[tuple[float, np.ndarray]] = deque(maxlen=1)
        self._goal = np.zeros(0)
        self._last_send_time = -math.inf
        self._fault = ""
        self._fault_time = -math.inf
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._read_positions()
        self._thread = threading.Thread(target=self._run, name=display_name, daemon=True)
        self._thread.start()

    def _read_positions(self) -> None:
        request_time = time.monotonic()
        values = self._plugin.call("read", timeout_s=loader.CALL_TIMEOUT_S)
        names_by_lowercase = {name.lower(): name for name in values} if isinstance(values, dict) else {}
        if set(names_by_lowercase) != set(self._action_space.names):
            actual_names = ", ".join(names_by_lowercase) or "no joint positions"
            expected_names = ", ".join(self._action_space.names)
            raise EtudeError(
                f"{self._display_name} gives {actual_names}, and rig.toml's [joints] has {expected_names}."
            )
        self._plugin_joint_names = [names_by_lowercase[name] for name in self._action_space.names]
        state = [values[name] for name in self._plugin_joint_names]
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in state):
            raise EtudeError(f"{self._display_name} gives a position that is not a finite number.")
        self._history.add_sample(request_time, np.array(state, float))

    def _send_target(self, command_time: float, target: np.ndarray) -> None:
        now = time.monotonic()
        space = self._action_space
        state = self._history.latest_sample[1]
        if now - command_time > MAX_STATE_AGE_S:  # the safety filter has stopped the arm since this command
            return
        if command_time - self._last_send_time <= MAX_STATE_AGE_S:
            target = space.limit_action(target, self._goal, RECOVERY_SPEED_SCALE)
        is_blocked = np.abs(target - state) > MAX_TRACKING_LAG_S / self._period_s * np.array(space.max_step)
        is_blocked[list(space.gripper_axes)] = False
        # A blocked joint is sent its measured position, since it would otherwise jump when it comes free.
        self._goal = np.where(is_blocked, state, target)
        self._last_send_time = now
        self._plugin.call(
            "send",
            dict(zip(self._plugin_joint_names, self._goal.tolist(), strict=True)),
            timeout_s=loader.CALL_TIMEOUT_S,
        )
        if is_blocked.any():
            raise EtudeError(
                f"{self._display_name}: {space.names[is_blocked.argmax()]} is blocked, or slower than its limit."
            )

    def _run(self) -> None:
        while not self._stop_event.is_set():
            self._wake_event.wait(self._period_s / 2)
            self._wake_event.clear()
            try:
                if self._pending_targets:
                    self._send_target(*self._pending_targets.pop())
                self._read_positions()
            except EtudeError as error:
                if not self._plugin.is_alive:  # a restart could move the arm, so it is left to the operator
                    self._fault = f"{error} Quit, and run the command again."
                    self._fault_time = math.inf
                    return
                self._fault = str(error)
                self._fault_time = time.monotonic()

    def read(self) -> ArmReading:
        """Return the latest positions and any recent fault."""
        sample_time, state = self._history.latest_sample
        return ArmReading(
            state, sample_time, self._fault if time.monotonic() - self._fault_time < FAULT_HOLD_TIME_S else None
        )

    def get_state_at(self, time: float) -> np.ndarray:
        """Return the positions at the monotonic `time` in seconds."""
        return self._history.interpolate_at(time)

    def send(self, action: np.ndarray) -> None:
        """Queue `action` as the next target, replacing any that is not yet sent."""
        self._pending_targets.append((time.monotonic(), action))
        self._wake_event.set()

    def disable_torque(self, interrupted: bool) -> bool:
        """Return False, since no park pose is known for a plugin's arm."""
        return False

    def get_action(self) -> np.ndarray | None:
        """Return the leader's positions, or None if it has a fault or its reading is stale."""
        reading = self.read()
        return None if reading.fault or time.monotonic() - reading.time > MAX_STATE_AGE_S else reading.state

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: leaders are not driven. At a takeover, the arm converges on its leader at reduced speed."""

    def close(self) -> None:
        """Stop the polling thread."""
        self._stop_event.set()
        self._wake_event.set()
        self._thread.join()


@contextlib.contextmanager
def connect_devices(
    directory: Path, rig_config: RigConfig
) -> Iterator[tuple[PluginJointDevice, PluginJointDevice | None]]:
    """Start the plugins in `directory`, and yield the arm and the leader, if any.

    The arm is started last, so that an error in the leader does not leave the arm's torque enabled.
    """
    space = make_action_space(rig_config)
    leader = None
    with contextlib.ExitStack() as stack:

        def open_device(role: loader.DeviceRole, source: str, options: dict[str, object]) -> PluginJointDevice:
            plugin = stack.enter_context(
                contextlib.closing(loader.start_plugin(role, source, options, rig_config.python, directory))
            )
            device = PluginJointDevice(f"The {role.lower()} {source}", plugin, space, rig_config.rate_hz)
            return stack.enter_context(contextlib.closing(device))

        if rig_config.leader.source:
            leader = open_device("Teleoperator", rig_config.leader.source, rig_config.leader.options)
        arm = open_device("Arm", rig_config.arm.source, rig_config.arm.options)
        for name, value, low, high in zip(space.names, arm.read().state, space.low, space.high, strict=True):
            tolerance = RANGE_TOLERANCE_FRACTION * (high - low)
            if not low - tolerance <= value <= high + tolerance:
                raise EtudeError(
                    f"{name} is at {value:.4g}, far outside rig.toml's {low:g} to {high:g}; check its units."
                )
        yield arm, leader
