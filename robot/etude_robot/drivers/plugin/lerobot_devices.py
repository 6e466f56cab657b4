"""LeRobot's devices as plugins. This runs under a Python that has LeRobot, and imports nothing of Etude's."""

import contextlib
import dataclasses
import importlib
import pkgutil
from typing import Any

import draccus
import numpy as np
from lerobot import cameras, robots, teleoperators
from lerobot.motors import SerialMotorsBus
from lerobot.utils.import_utils import register_third_party_plugins

POSITION_SUFFIX = ".pos"


def _make_config(package: Any, config_class: Any, kind: str, options: dict[str, Any]) -> Any:
    """Decode `options` as the config of the type `kind`. LeRobot registers a type when its module is imported."""
    register_third_party_plugins()
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if module.ispkg and kind not in config_class.get_known_choices():
            with contextlib.suppress(ImportError):  # of another device's library
                importlib.import_module(module.name)
    if kind not in config_class.get_known_choices():
        raise ValueError(f"LeRobot has no {kind} here, only {', '.join(sorted(config_class.get_known_choices()))}")
    return draccus.decode(config_class, {**options, "type": kind})


def _keep_torque_on_disconnect(config: Any) -> None:
    """Stop LeRobot from disabling torque on disconnect, which would drop the arm."""
    for field in dataclasses.fields(config):
        if field.name.endswith("disable_torque_on_disconnect"):
            setattr(config, field.name, False)
        elif dataclasses.is_dataclass(component := getattr(config, field.name)):
            _keep_torque_on_disconnect(component)


def _patch_to_connect_without_motion(arm: Any) -> None:
    """Stop LeRobot's `connect` from disabling a holding arm's torque and then driving it to stale goals."""
    bus = arm.bus
    configure = arm.configure
    enable_torque = arm.bus.enable_torque

    def enable_torque_at_present_position(*arguments: Any, **options: Any) -> None:
        bus.sync_write("Goal_Position", bus.sync_read("Present_Position", normalize=False), normalize=False)
        enable_torque(*arguments, **options)

    def configure_unless_holding() -> None:
        if not all(bus.sync_read("Torque_Enable", normalize=False).values()):
            configure()

    bus.enable_torque = enable_torque_at_present_position
    arm.configure = configure_unless_holding


def _connect_calibrated(device: Any) -> None:
    device.connect(calibrate=False)
    if not device.is_calibrated:
        device.disconnect()
        raise ValueError(f"{device} does not have its calibration; check its id, or run lerobot-calibrate")


def _extract_positions(features: dict[str, Any]) -> dict[str, float]:
    return {
        name.removesuffix(POSITION_SUFFIX): value for name, value in features.items() if name.endswith(POSITION_SUFFIX)
    }


class Arm:
    """The LeRobot robot of the type `kind`."""

    def __init__(self, kind: str, options: dict[str, Any]) -> None:
        _keep_torque_on_disconnect(config := _make_config(robots, robots.RobotConfig, kind, options))
        self._robot = robots.make_robot_from_config(config)
        robot = self._robot
        for component in (robot, *vars(robot).values()):
            if isinstance(getattr(component, "bus", None), SerialMotorsBus):
                _patch_to_connect_without_motion(component)
        self._zero_velocities = {name: 0.0 for name in robot.action_features if name.endswith(".vel")}  # such as wheels
        _connect_calibrated(robot)

    def read(self) -> dict[str, float]:
        """Return each joint's position by name, in LeRobot's units."""
        observation = self._robot.get_observation()
        return _extract_positions(
            {name: observation[name] for name in self._robot.action_features if name in observation}
        )

    def send(self, targets: dict[str, float]) -> None:
        """Send the position `targets` by joint name, and zero for every velocity action."""
        self._robot.send_action(
            self._zero_velocities | {name + POSITION_SUFFIX: value for name, value in targets.items()}
        )

    def close(self) -> None:
        """Disconnect, with torque left enabled."""
        self._robot.disconnect()


class Teleoperator:
    """The LeRobot teleoperator of the type `kind`."""

    def __init__(self, kind: str, options: dict[str, Any]) -> None:
        config = _make_config(teleoperators, teleoperators.TeleoperatorConfig, kind, options)
        self._device = teleoperators.make_teleoperator_from_config(config)
        _connect_calibrated(self._device)

    def read(self) -> dict[str, float]:
        """Return each joint's position by name, in LeRobot's units."""
        return _extract_positions(self._device.get_action())

    def close(self) -> None:
        """Disconnect the device."""
        self._device.disconnect()


class Camera:
    """The LeRobot camera of the type `kind`."""

    def __init__(self, kind: str, options: dict[str, Any]) -> None:
        config = _make_config(cameras, cameras.CameraConfig, kind, options)
        self._camera = cameras.make_cameras_from_configs({"camera": config})["camera"]
        self._camera.connect()

    def read(self) -> np.ndarray:
        """Block until the next frame and return it as uint8 RGB [height, width, 3]."""
        return self._camera.read()

    def close(self) -> None:
        """Disconnect the camera."""
        self._camera.disconnect()
