"""Teleoperation by SpaceMouse, gamepad and keys, with synthetic input events."""

import contextlib
import os
import struct

import pytest

from etude_core.config.rig_config import RigConfig
from etude_core.config.rigs.industrial import TeleopSettings
from etude_core.errors import EtudeError
from etude_robot.teleop import cartesian_teleoperator, input_devices
from etude_robot.teleop.cartesian_teleoperator import CartesianTeleoperator
from etude_robot.teleop.input_devices import EV_ABS, EV_KEY, EV_REL, EV_SYN, INPUT_EVENT_STRUCT, TeleopInputDevice
from tests.support.cli_driver import wait_until

evdev = pytest.importorskip("evdev").ecodes
RIG_CONFIG = RigConfig("fanuc", rate_hz=20)


@contextlib.contextmanager
def open_fifo_device(kind, path):
    os.mkfifo(path)
    with (
        os.fdopen(os.open(path, os.O_RDWR), "wb", buffering=0) as pipe,
        contextlib.closing(TeleopInputDevice(kind, path)) as device,
    ):
        yield device, pipe


def send_events(pipe, *events):
    pipe.write(b"".join(INPUT_EVENT_STRUCT.pack(0, 0, *event) for event in events))


@pytest.mark.e2e
def test_spacemouse_requires_enable_button_and_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(cartesian_teleoperator, "GRIP_COMMAND_DURATION_S", 60)
    with open_fifo_device("spacemouse", tmp_path / "mouse") as (device, pipe):
        get_action = CartesianTeleoperator(RIG_CONFIG, device, lambda: 0.0).get_action
        send_events(pipe, (EV_ABS, evdev.ABS_Z, -350), (EV_ABS, evdev.ABS_X, 20), (EV_KEY, evdev.BTN_1, 1))
        wait_until(lambda: len(device._deflections) == 2)
        assert not get_action().any()
        send_events(pipe, (EV_KEY, evdev.BTN_0, 1))
        wait_until(lambda: get_action().tolist() == [0, 0, 1, 0, 0, 0, 0])
        send_events(pipe, (EV_SYN, evdev.SYN_DROPPED, 0))
        wait_until(lambda: not get_action().any())

        send_events(pipe, (EV_KEY, evdev.BTN_0, 1), (EV_REL, evdev.REL_Y, 350), (EV_KEY, evdev.BTN_1, 1))
        wait_until(lambda: get_action().tolist() == [0, 0, 0, 0, 0, 0, 1])  # a relative axis times out
        (tmp_path / "mouse").unlink()
        pipe.close()
        wait_until(lambda: get_action() is None)


def test_gamepad_axes_are_normalized_and_rotated_to_the_world_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(input_devices.fcntl, "ioctl", lambda *_: struct.pack("6i", 128, 0, 255, 0, 0, 0))
    with open_fifo_device("gamepad", tmp_path / "pad") as (device, pipe):
        teleoperator = CartesianTeleoperator(
            RigConfig("fanuc", teleop=TeleopSettings(turn_deg=-90)), device, lambda: 0.0
        )
        send_events(pipe, (EV_ABS, evdev.ABS_X, 130), (EV_ABS, evdev.ABS_Y, 0), (EV_KEY, evdev.BTN_TL, 1))
        wait_until(lambda: teleoperator.get_action() == pytest.approx([1, 0, 0, 0, 0, 0, 0]))
        send_events(pipe, (EV_KEY, evdev.BTN_TL, 0))
        wait_until(lambda: not teleoperator.get_action().any())


def test_missing_device_is_reported(tmp_path):
    with pytest.raises(EtudeError, match=r"gamepad .* cannot be opened \(No such file"):
        TeleopInputDevice("gamepad", tmp_path / "pad")


def test_repeated_jogs_do_not_accumulate_and_stale_jogs_expire(monkeypatch):
    now = [0.0]
    teleoperator = CartesianTeleoperator(RIG_CONFIG, None, lambda: 0.0)
    monkeypatch.setattr(cartesian_teleoperator.time, "monotonic", lambda: now[0])
    for _ in range(50):
        teleoperator.jog_axis("y", -1)
    assert sum(teleoperator.get_action()[1] for _ in range(100)) * 120 / 20 == pytest.approx(-RIG_CONFIG.teleop.step_mm)
    teleoperator.jog_axis("z", 1)
    teleoperator.jog_axis("grip", 1)
    now[0] = 1.0
    assert not teleoperator.get_action().any()
