"""`etude demo --env` through its real processes, with small stages and small encoders."""

from pathlib import Path

import numpy as np
import pytest

from etude_core.storage.workspace import Workspace
from etude_robot.control.journal_replay import replay_journal
from tests.support.cli_driver import run_etude
from tests.support.demo_process import SMALL_TRAINING_FLAGS, DemoProcess, load_episodes, run_demo
from tests.support.fakes import toy_environments

STEP_COUNT = 100


def make_flags(function_name):
    return (
        *("--env", f"{toy_environments.__file__}:{function_name}", "--instruction", "reach the red square"),
        *("--demonstrations", "3", "--steps", str(STEP_COUNT), "--device", "cpu", *SMALL_TRAINING_FLAGS),
    )


@pytest.fixture(scope="module")
def movement_run(tiny_encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("movements")
    return root, run_demo(tiny_encoder, root, *make_flags("make_movement_environment"))


def test_the_result_has_the_fields_of_the_demo(movement_run):
    root, result = movement_run
    assert (result["task"], result["steps"]) == ("toy_environments-movement_environment", STEP_COUNT)
    assert {"success_before", "success_after", "success_during", "seconds"} <= result.keys()
    assert Path(result["curve"]).exists()
    assert [episode.summary.outcome for episode in load_episodes(root, "demonstration")] == ["success"] * 3


def test_every_movement_comes_from_the_policy_and_truncation_ends_the_episode(movement_run):
    for episode in load_episodes(movement_run[0], "practice"):
        assert {tick.motion.source for tick in episode.ticks if tick.motion} == {"policy"}
        assert episode.summary.step_count <= toy_environments.TIME_LIMIT_STEPS
        assert replay_journal(episode) == [tick.motion for tick in episode.ticks]


def test_a_box_outside_the_unit_range_holds_positions(tiny_encoder, tmp_path):
    flags = (*make_flags("make_position_environment"), "--reward", "sparse", "--set", "decision_period_s=0.15")
    assert run_demo(tiny_encoder, tmp_path, *flags)["steps"] == STEP_COUNT
    episode = load_episodes(tmp_path, "practice")[0]
    assert episode.header.spec.chunk_ticks == 3
    assert episode.sent_actions[0] == pytest.approx([10, 10])


def test_an_imported_dataset_replaces_the_expert(movement_run, tiny_encoder, tmp_path):
    root = tmp_path / "workspace"
    run_etude(movement_run[0], "export", str(tmp_path / "dataset"), "--only", "demonstration")
    run_etude(root, "import", str(tmp_path / "dataset"))
    flags = (*make_flags("make_environment_without_expert"), "--reward", "sparse")
    assert run_demo(tiny_encoder, root, *flags)["steps"] == STEP_COUNT
    converted = [e for e in load_episodes(root, "demonstration") if e.summary.start.series.startswith("demonstrations")]
    for episode, original in zip(converted, load_episodes(movement_run[0], "demonstration"), strict=True):
        assert episode.header.spec == original.header.spec
        np.testing.assert_allclose(episode.sent_actions[: original.summary.step_count], original.sent_actions, 0, 1e-6)


def test_a_missing_expert_is_reported_before_any_episode(tiny_encoder, tmp_path):
    with DemoProcess(tiny_encoder, tmp_path, "--json", *make_flags("make_environment_without_expert")) as demo:
        exit_status, (line,) = demo.wait_for_exit()
    assert exit_status == 1
    assert 'info["expert_action"] is missing' in line
    assert not Workspace(tmp_path).episodes.list_summaries()
