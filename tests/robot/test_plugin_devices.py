"""Plugin processes, and the arms and teleoperators that they drive."""

import contextlib
import time

import numpy as np
import pytest

from etude_core.config.rig_config import load_rig_config
from etude_core.errors import EtudeError
from etude_core.plugins.process import PluginProcess
from etude_robot.drivers.plugin import arm as plugin_arm
from etude_robot.drivers.plugin import loader
from examples.plugins import toy_plugins
from tests.support.cli_driver import wait_until

FAULTY_PLUGIN_SOURCE = """
import os, time
class FaultyPlugin:
    def __init__(self, Factor): self.factor = Factor
    def scale(self, fields): print("noise"); return {name: value * self.factor for name, value in fields.items()}
    def fail(self): raise ValueError("two\\nlines")
    def hang(self): time.sleep(60)
    def crash(self): os._exit(9)
"""


def start_faulty_plugin(directory):
    (directory / "my plugin.py").write_text(FAULTY_PLUGIN_SOURCE)
    return contextlib.closing(
        PluginProcess(
            display_name="The toy",
            class_reference="my plugin.py:FaultyPlugin",
            options={"Factor": 2},
            python="",
            working_directory=directory,
        )
    )


def test_plugin_survives_an_exception_and_round_trips_arrays(tmp_path):
    arrays = {
        "image": np.arange(24, dtype=np.uint8).reshape(2, 4, 3)[:, ::2],
        "none": np.zeros((0, 3)),
        "n": np.float32(2),
    }
    with start_faulty_plugin(tmp_path) as plugin:
        with pytest.raises(EtudeError, match=r"^The toy failed with ValueError: two lines\.$"):
            plugin.call("fail", timeout_s=30)
        np.testing.assert_equal(plugin.call("scale", arrays, timeout_s=30), {name: 2 * arrays[name] for name in arrays})


@pytest.mark.parametrize(
    ("method", "timeout_s", "message"), [("hang", 0.1, "no answer within"), ("crash", 30, "has died")]
)
def test_hung_or_crashed_plugin_is_reported_and_terminated(tmp_path, method, timeout_s, message):
    with start_faulty_plugin(tmp_path) as plugin:
        with pytest.raises(EtudeError, match=message):
            plugin.call(method, timeout_s=timeout_s)
        assert not plugin.is_alive


def write_rig_config(directory, old="", new=""):
    (directory / "rig.toml").write_text(toy_plugins.RIG_FILE.replace(old, new).replace("leader =", "# "))
    return load_rig_config(directory / "rig.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("y = [-100, 100, 150]", "y = [100, -100, 150]", "joints.y is"),
        ("y = [-100, 100, 150]", "y = [-100, 100, inf]", "joints.y is"),
        ("y = [", "z = [", r"gives x, y, and rig.toml's \[joints\] has x, z"),
        ("x = [-100, 100, 150]", "x = [-1, 1, 1]", "x is at 40, far outside"),
        (":Arm", ":Leg", "no attribute 'Leg'"),
        ("time_limit_s = 60", 'python = "/no/python"', "cannot start: /no/python"),
    ],
)
def test_invalid_config_is_reported_before_any_target_is_sent(tmp_path, old, new, message):
    with (
        pytest.raises(EtudeError, match=message),
        plugin_arm.connect_devices(tmp_path, write_rig_config(tmp_path, old, new)),
    ):
        pass
    assert not (tmp_path / "sent").exists()


@pytest.mark.e2e
def test_arm_faults_on_exception_blocked_joint_and_timeout(tmp_path, monkeypatch):
    with plugin_arm.connect_devices(tmp_path, write_rig_config(tmp_path)) as (arm, _):
        (tmp_path / "fault").write_text("raise")
        wait_until(lambda: "no status packet" in (arm.read().fault or ""))
        (tmp_path / "fault").write_text("stick")
        wait_until(lambda: not arm.read().fault)

        def push_and_check_blocked():
            arm.send(np.array([40.0, 100.0]))
            return "y is blocked" in (arm.read().fault or "")

        wait_until(push_and_check_blocked)
        assert np.loadtxt(tmp_path / "sent", ndmin=2)[:, 1].max() <= 75  # half a second at its top speed
        monkeypatch.setattr(loader, "CALL_TIMEOUT_S", 0.1)
        (tmp_path / "fault").write_text("hang")
        wait_until(lambda: "run the command again" in (arm.read().fault or ""))


@pytest.mark.e2e
def test_target_jump_is_rate_limited(tmp_path, monkeypatch):
    # Both targets belong to one motion, even on a loaded machine.
    monkeypatch.setattr(plugin_arm, "MAX_STATE_AGE_S", 60)
    with plugin_arm.connect_devices(tmp_path, write_rig_config(tmp_path)) as (arm, _):
        for y in (1.0, 60.0):
            previous_y = arm.read().state[1]
            arm.send(np.array([40.0, y]))
            wait_until(lambda: arm.read().state[1] != previous_y)  # noqa: B023
        assert arm.get_state_at(time.monotonic())[1] == 1 + 1.5 * 150 / 30
