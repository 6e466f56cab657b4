"""The selection of a backend, its checks and its calibration steps by the kind of rig."""

from typing import get_args

import pytest

from etude import diagnostics
from etude.cli.main import main
from etude_core.config.rig_config import RigKind, load_rig_config
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.service import RobotOptions
from etude_robot.factory import RIG_BACKENDS, load_robot_spec


@pytest.fixture
def init_workspace(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_init(rig_name):
        assert main(["init", rig_name, "--workspace", str(tmp_path)]) == 0
        return Workspace(tmp_path)

    return run_init


def test_every_kind_of_rig_has_a_backend():
    assert set(RIG_BACKENDS) == set(get_args(RigKind))


@pytest.mark.parametrize(
    ("rig_name", "decision_period_s", "expected_ticks"),
    [("koch-emulated", 0, 6), ("koch-emulated", 0.1, 3), ("fanuc-emulated", 0, 4), ("so101", 0.001, 1)],
)
def test_decision_period_sets_chunk_ticks(init_workspace, rig_name, decision_period_s, expected_ticks):
    spec = load_robot_spec(init_workspace(rig_name), RobotOptions(decision_period_s=decision_period_s))
    assert spec.chunk_ticks == expected_ticks


def test_koch_policy_requires_geometry_but_teleoperation_does_not(init_workspace):
    workspace = init_workspace("koch-emulated")
    config = load_rig_config(workspace.rig_config_path)
    diagnostics.require_rig_ready(workspace, config, uses_policy=True)
    workspace.calibration_store.delete("right_follower.geometry")
    diagnostics.require_rig_ready(workspace, config, uses_policy=False)
    with pytest.raises(EtudeError, match="Before a policy drives right_follower"):
        diagnostics.require_rig_ready(workspace, config, uses_policy=True)


@pytest.mark.parametrize(
    ("rig_name", "step", "message"),
    [
        ("sim", "board", "needs no calibration"),
        ("so101", "camera", "lerobot-calibrate"),
        ("fanuc-emulated", "joints", "A fanuc arm is calibrated on its own controller"),
    ],
)
def test_unsupported_calibration_step_is_rejected(init_workspace, capsys, rig_name, step, message):
    assert main(["calibrate", step, "--workspace", str(init_workspace(rig_name).root)]) == 1
    assert message in capsys.readouterr().err


def test_board_step_writes_a_pdf(init_workspace):
    root = init_workspace("so101").root
    assert main(["calibrate", "board", "--workspace", str(root)]) == 0
    assert (root / "board.pdf").read_bytes().startswith(b"%PDF")
