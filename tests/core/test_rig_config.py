"""Parsing and validation of `rig.toml`."""

import pytest

from etude.cli.main import main
from etude_core.config.rig_config import load_rig_config
from etude_core.errors import EtudeError
from tests.support.industrial_emulators import initialize_workspace


@pytest.fixture(autouse=True)
def keep_signal_handlers(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


@pytest.fixture
def config_path(tmp_path):
    assert main(["init", "koch-bimanual", "--workspace", str(tmp_path)]) == 0
    return tmp_path / "rig.toml"


def test_bom_crlf_and_letter_case_do_not_change_the_config(config_path):
    expected = load_rig_config(config_path)
    text = config_path.read_text().replace("[arms.left]", "[Arms.LEFT]").replace('kind = "opencv"', 'Kind = "OpenCV"')
    config_path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_rig_config(config_path) == expected


@pytest.mark.parametrize(
    ("placeholder", "keys"),
    [
        ("/dev/serial/by-id/unknown", "arms.left.follower and arms.left.leader"),
        ("/dev/v4l/by-path/unknown", "cameras.top.source and cameras.side.source"),
    ],
)
def test_device_that_is_named_twice_is_rejected(config_path, placeholder, keys):
    config_path.write_text(config_path.read_text().replace(placeholder, "device"))
    with pytest.raises(EtudeError, match=f"{keys} are both 'device'"):
        load_rig_config(config_path)


def test_init_does_not_overwrite_an_existing_config(config_path):
    config_path.write_text("mine")
    assert main(["init", "sim", "--workspace", str(config_path.parent)]) == 1
    assert config_path.read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("speed_deg_s = 120", "speed_deg_s = 900", "limits.speed_deg_s is 900; allowed: a number from 10 to 300"),
        ("speed_deg_s = 120", "speed_deg_s = nan", "limits.speed_deg_s is nan; allowed"),
        ("arm_gap_mm", "arm_gap", "limits.arm_gap is not a known key; allowed there: speed_deg_s,"),
        ('"opencv"', '"webcam"', "cameras.top.kind is 'webcam'; allowed: one of opencv, realsense, emulated"),
        ("base = [0, 140, 0]", "", "arms.left.base is missing"),
        ("[0, 140, 0]", "[0, 140]", r"arms.left.base is .*allowed: \[x in mm"),
        ("cameras.top", 'cameras."../up"', "must be named with letters"),
        ("width = 640", "width = 641", "cameras.top.width is 641; allowed: an even number"),
        ("# [keys.terminal]\n# success", "[keys.terminal]\nwin", "keys.terminal.win is not a known key"),
        ("rate_hz = 30", "rate_hz = ", "line 4"),
        ("[0, 140, 0]", "[0, -140, 90]", "base is the same position for both arms"),
        ("format = 1", "format = 2", "has format 2"),
    ],
)
def test_invalid_setting_reports_key_and_allowed_values(config_path, old, new, message):
    config_path.write_text(config_path.read_text().replace(old, new, 1))
    with pytest.raises(EtudeError, match=message):
        load_rig_config(config_path)


@pytest.mark.parametrize(
    ("rig_name", "settings", "message"),
    [
        ("fanuc", {"cell__x_mm": [0.4, 0.7]}, r"cell.x_mm is \[0.4, 0.7\]; allowed: \[lowest, highest\] in mm"),
        ("fanuc", {"cell__z_mm": [100, -100]}, "cell.z_mm is"),
        ("fanuc", {"cell__tool_mm": 150}, r"cell.tool_mm is 150; allowed: \[x, y, z\]"),
        ("fanuc", {"cell__fenced": "no"}, "cell.fenced is 'no'; allowed: true or false"),
        ("fanuc", {"limits": {"speed_deg_s": 10}}, r"\[limits\] does not apply to a fanuc rig"),
        ("fanuc", {"fanuc__gripper": "RO"}, "needs close_output"),
        ("flexiv", {"flexiv__control": "cartesian", "cell__actions": "joints"}, "needs cell.actions"),
        ("flexiv", {"teleop__device": "gamepad"}, "teleop.source is missing"),
    ],
)
def test_invalid_industrial_setting_reports_key(tmp_path, rig_name, settings, message):
    with pytest.raises(EtudeError, match=message):
        load_rig_config(initialize_workspace(tmp_path, rig_name, **settings).rig_config_path)
