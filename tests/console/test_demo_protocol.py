"""How the demo selects its protocol, its hyperparameters, its names and its imported demonstrations."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from etude.cli.main import main
from etude.demo.config import DemoConfig, DemoOptions, select_protocol
from etude.demo.gymnasium_protocol import make_gymnasium_config
from etude.demo.imported_demonstrations import convert_demonstrations, list_imported_demonstrations
from etude.demo.run_plan import plan_run
from etude_core.config.training_settings import TrainingSettings
from etude_core.errors import EtudeError
from etude_core.schema import action_box
from etude_core.schema.episode_records import StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec
from etude_core.storage.atomic_io import write_atomically, write_json
from etude_core.storage.episode_store import NO_RIG_SERIES
from etude_core.storage.workspace import Workspace
from tests.support.factories import SLIDER, write_episode

OPTIONS = DemoOptions("push", Instruction.parse("push it"), steps=100, seed=0, reward_source="rewind", device="auto")
SINGLE_TASK_OPTIONS = replace(OPTIONS, demonstration_count=2)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def make_plan(workspace, *assignments, options=OPTIONS, device="cpu"):
    config = select_protocol(DemoConfig(), options, workspace)
    return plan_run(options, config, TrainingSettings.load(workspace.root, assignments), workspace, device)


def add_imported_episode(workspace, name, text):
    start = StartCommand(Instruction.parse(text), "demonstration", NO_RIG_SERIES, 10)
    return write_episode(workspace.episodes, name, [0.25] * 6, "success", "label", start).summary


def test_with_no_demonstration_the_names_and_update_counts_are_those_of_earlier_releases(workspace):
    plan = make_plan(workspace)
    assert (plan.reward_name, plan.policy_name) == ("reward-rewind", "policy-rewind")
    assert plan.run_name == f"push-rewind-seed0-{OPTIONS.instruction.task_digest}"
    assert (plan.training_config.perception.encoder, plan.training_config.iql.updates) == ("layout", 2000)
    assert make_plan(workspace, "iql.updates=2500").training_config.iql.updates == 2500


def test_demonstrations_select_the_keypoint_encoder_and_no_other_task(workspace):
    config = select_protocol(DemoConfig(), SINGLE_TASK_OPTIONS, workspace)
    assert (config.training_tasks, config.max_episode_steps) == ((), 200)
    assert make_plan(workspace, options=SINGLE_TASK_OPTIONS).training_config.perception.encoder == "keypoints"


def test_a_run_with_demonstrations_from_an_earlier_release_keeps_its_protocol(workspace):
    workspace.get_run_directory(SINGLE_TASK_OPTIONS.run_name).mkdir(parents=True)
    plan = make_plan(workspace, options=SINGLE_TASK_OPTIONS)
    assert (plan.run_name, plan.training_config.perception.encoder) == (SINGLE_TASK_OPTIONS.run_name, "layout")


@pytest.mark.parametrize(
    ("assignment", "expected_fields"),
    [
        ("preset=small", []),
        ("sac.utd_ratio=9", ["run_name"]),
        ("policy.hidden_dim=32", ["policy_name", "run_name"]),
        ("decision_period_s=0.3", ["reward_name", "policy_name", "run_name"]),
    ],
)
def test_a_setting_changes_only_the_names_that_depend_on_it(workspace, assignment, expected_fields):
    default_names = vars(make_plan(workspace))
    names = vars(make_plan(workspace, assignment))
    fields = ("reward_name", "policy_name", "run_name")
    assert [field for field in fields if names[field] != default_names[field]] == expected_fields


def test_a_pretrained_policy_keeps_its_preset_on_another_device(workspace):
    assert make_plan(workspace, device="cuda").training_config.preset == "large"
    write_atomically(workspace.get_model_path("policy-rewind"), b"")
    assert make_plan(workspace, device="cuda") == make_plan(workspace)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--position-actions"], "--position-actions needs --env"),
        (["--env", "a.py:f", "--task", "push"], "cannot be combined with --env"),
        (["--env", "a.py:f"], "--env needs --instruction"),
        (["--env", "a.py:f", "--instruction", "go"], "--env needs --demonstrations"),
        (["--env", "a.py", "--instruction", "go", "--demonstrations", "1"], "expected FILE.py:FUNCTION"),
        (["--env", "a.py:f", "--instruction", "go", "--demonstrations", "1"], "a.py does not exist"),
        (["--set", "sac.utd=1"], "sac.utd"),
    ],
)
def test_invalid_flags_are_named_and_create_no_workspace(tmp_path, capsys, flags, expected_text):
    assert main(["demo", "--workspace", str(tmp_path / "new"), *flags]) == 1
    assert expected_text in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_imported_demonstrations_must_be_enough_and_unambiguous(workspace):
    summary = add_imported_episode(workspace, "first", "another sentence")
    assert list_imported_demonstrations(workspace, OPTIONS.instruction) == [summary]
    with pytest.raises(EtudeError, match="has only 1 imported"):
        make_gymnasium_config(DemoConfig(), SINGLE_TASK_OPTIONS, workspace, "a.py:f")
    add_imported_episode(workspace, "second", "a third sentence")
    with pytest.raises(EtudeError, match="expected one of the imported ones"):
        list_imported_demonstrations(workspace, OPTIONS.instruction)


def test_imported_movements_are_normalized_to_the_environments_box(workspace):
    summaries = [add_imported_episode(workspace, "first", "push it")]
    box_path = workspace.cache_directory / action_box.FILENAME
    write_json(box_path, action_box.ActionBox((-0.5,), (0.5,)), action_box.FORMAT_VERSION)
    spec = structs.replace(SLIDER, kind="gymnasium", cameras=(CameraSpec("top", 16, 16),), chunk_ticks=2)
    with pytest.raises(EtudeError, match=r"rate_hz 10\.0, but --env has 20\.0"):
        convert_demonstrations(workspace, summaries, structs.replace(spec, rate_hz=20.0), OPTIONS.instruction, "series")
    (summary,) = convert_demonstrations(workspace, summaries, spec, OPTIONS.instruction, "series")
    episode = workspace.episodes.load(summary.episode)
    assert np.array_equal(episode.sent_actions, np.full((6, 1), 0.5))
    assert [images["top"].shape for _, images in episode.iter_observations()] == [(16, 16, 3)] * 4
