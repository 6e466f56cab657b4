"""Reading, writing and validation of Koch calibration files."""

import json
from pathlib import Path

import numpy as np
import pytest

from etude.cli.main import main
from etude_core.errors import EtudeError
from etude_robot.drivers.koch.calibration import Calibration
from etude_robot.emulators.koch.initial_state import make_calibration

THIRD_PARTY_DIRECTORY = Path(__file__).parents[3] / "shared/data/koch-calibration"


@pytest.fixture(autouse=True)
def keep_signal_handlers(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_calibration_round_trips_in_lerobot_format(tmp_path):
    path = tmp_path / "arm.json"
    calibration = make_calibration("left_leader")
    calibration.save(path)
    assert list(json.loads(path.read_text())["elbow_flex"]) == [
        "id",
        "drive_mode",
        "homing_offset",
        "range_min",
        "range_max",
    ]
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Calibration.load(path) == calibration


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"range_max": 4200}, "wraps"),
        ({"range_min": 2000, "range_max": 2020}, "only 20 counts"),
        ({"id": 9}, "has ID 9"),
        ({"drive_mode": "yes"}, "malformed"),
    ],
)
def test_check_reports_the_invalid_joint(tmp_path, capsys, change, message):
    make_calibration("left_leader").save(path := tmp_path / "arm.json")
    joints = json.loads(path.read_text())
    path.write_text(json.dumps(joints | {"wrist_flex": joints["wrist_flex"] | change}))
    assert main(["calibrate", "check", str(path)]) == 1
    assert f"{path}: wrist_flex" in (error := capsys.readouterr().err)
    assert message in error


@pytest.mark.skipif(
    not THIRD_PARTY_DIRECTORY.exists(), reason="third-party calibration files are not part of the project"
)
class TestThirdPartyFiles:
    def test_valid_file_normalizes_like_lerobot(self):
        calibration = Calibration.load(THIRD_PARTY_DIRECTORY / "current/my_awesome_leader_arm.json")
        values = calibration.normalize_positions(np.array([0, 1316, 3805, 1065, 4095, 1823]))
        assert values == pytest.approx([-100, 0, 100, -100, 100, 0])

    @pytest.mark.parametrize(
        ("name", "message"),
        [
            ("current/my_awesome_follower_arm.json", "wrist_flex has range_min 3086 above"),
            ("current/my_awesome_follower_arm_.json", "gripper has a range of only 22"),
            ("pre-2025/main_follower.json", "pre-2025 format.*etude calibrate joints"),
            ("pre-2025/main_leader.json", "pre-2025 format.*etude calibrate joints"),
        ],
    )
    def test_invalid_file_is_rejected(self, name, message):
        with pytest.raises(EtudeError, match=message):
            Calibration.load(THIRD_PARTY_DIRECTORY / name)
