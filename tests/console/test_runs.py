"""Which pretraining a task's run uses, as tasks and demonstrations are added."""

import json

import pytest
from msgspec import Struct
from msgspec.structs import replace

from etude.housekeeping.task_editing import reinstruct_episodes
from etude.training.requests import make_pretrain_request, make_reward_request
from etude.training.runs import TrainingRun, get_latest_pretraining, set_latest_pretraining
from etude_core.config.training_settings import apply_values, get_default_config
from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.schema.episode_records import StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.safetensors_io import save_tensors
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Pretrain
from tests.support.factories import INSTRUCTION, write_episode

NEW_TASK = "another task"


def add_demonstration(workspace: Workspace, name: str, text: str) -> None:
    start = StartCommand(Instruction.parse(text), "demonstration", "demonstrations", max_steps=1000)
    write_episode(workspace.episodes, name, [1.0] * 5, "success", "success", start)


def fake_training(workspace: Workspace, encoder="keypoints", values=None, base=None) -> Pretrain:
    """Record a training on all demonstrations, with an empty file as its model."""
    config = apply_values(get_default_config("small", encoder), values or {})
    reward = make_reward_request(workspace, workspace.list_demonstrations(), config.reward.updates, "rewind", None)
    request = make_pretrain_request(reward, config, base, "direct")
    write_atomically(workspace.get_model_path(request.model), b"")
    set_latest_pretraining(workspace, request)
    return request


def fake_practice(workspace: Workspace, text: str) -> TrainingRun:
    """Record a run of the task `text` that has reached version 7."""
    run = TrainingRun.load(workspace, text, for_practice=True)
    write_atomically(workspace.get_model_path(run.pretrain_request.model), b"")
    save_tensors(workspace.get_version_path(run.name, 7), {}, Struct())
    run.save()
    return run


@pytest.fixture
def workspace(tmp_path) -> Workspace:
    workspace = Workspace(tmp_path)
    add_demonstration(workspace, "first", INSTRUCTION.text)
    return workspace


@pytest.mark.parametrize(("demonstrated_task", "keeps_run"), [(NEW_TASK, True), (INSTRUCTION.text, False)])
def test_practiced_task_keeps_its_run_until_it_is_demonstrated_again(workspace, demonstrated_task, keeps_run):
    old = fake_training(workspace)
    fake_practice(workspace, INSTRUCTION.text)
    add_demonstration(workspace, "later", demonstrated_task)
    new = fake_training(workspace)

    run = TrainingRun.load(workspace, INSTRUCTION.text)
    assert (run.pretrain_request, run.active_version) == ((old, 7) if keeps_run else (new, 0))
    assert TrainingRun.load(workspace, NEW_TASK).pretrain_request == new


def test_task_without_demonstrations_is_practiced_with_the_layout_encoder(workspace):
    values = {"iql.updates": 30, "reward.updates": 30, "sac.utd_ratio": 8, "policy.hidden_dim": 64}
    expected = fake_training(workspace, "layout", values)
    latest = fake_training(workspace, "keypoints", values)
    assert expected.model != latest.model
    assert TrainingRun.load(workspace, NEW_TASK, for_practice=True).pretrain_request == expected
    assert TrainingRun.load(workspace, NEW_TASK).pretrain_request == latest
    assert TrainingRun.load(workspace, INSTRUCTION.text, for_practice=True).pretrain_request == latest


def test_policy_with_a_base_keeps_its_encoder_for_a_new_task(workspace):
    latest = fake_training(workspace, base=BasePolicySpec("plugin", "plugins.py:Policy"))
    assert TrainingRun.load(workspace, NEW_TASK, for_practice=True).pretrain_request == latest


def test_saved_layout_run_is_found_until_its_task_is_demonstrated(workspace):
    fake_training(workspace)
    practiced = fake_practice(workspace, NEW_TASK)
    assert TrainingRun.load(workspace, NEW_TASK) == practiced

    add_demonstration(workspace, "second", INSTRUCTION.text)
    fake_training(workspace)
    assert TrainingRun.load(workspace, NEW_TASK) == practiced
    assert TrainingRun.load(workspace, NEW_TASK, for_practice=True) == practiced

    add_demonstration(workspace, "third", NEW_TASK)
    latest = fake_training(workspace)
    assert TrainingRun.load(workspace, NEW_TASK, for_practice=True).pretrain_request == latest


def test_training_with_other_settings_replaces_a_saved_layout_run(workspace):
    fake_training(workspace)
    practiced = fake_practice(workspace, NEW_TASK)
    latest = fake_training(workspace, values={"iql.updates": 30})
    assert TrainingRun.load(workspace, NEW_TASK).pretrain_request == latest
    assert TrainingRun.load(workspace, NEW_TASK, for_practice=True).name != practiced.name


def test_robot_spec_has_the_trained_decision_period(workspace):
    robot = workspace.episodes.load("first").header.spec
    fake_training(workspace, values={"decision_period_s": 7 / robot.rate_hz})
    assert TrainingRun.load(workspace, None).load_robot_spec() == replace(robot, chunk_ticks=7)


def test_pretraining_file_opens_in_formats_1_and_2_only(workspace):
    request = fake_training(workspace)
    path = workspace.root / "models" / "trained.json"
    fields = json.loads(path.read_text())
    assert fields["format"] == 2
    del fields["pretraining"]["config"]
    path.write_text(json.dumps(fields | {"format": 1}))
    assert get_latest_pretraining(workspace) == replace(request, config=None)
    path.write_text(json.dumps(fields | {"format": 3}))
    with pytest.raises(EtudeError, match="format 3"):
        get_latest_pretraining(workspace)


def test_reinstructed_demonstration_restarts_the_runs_of_its_two_tasks_only(workspace):
    for index, text in enumerate([INSTRUCTION.text, NEW_TASK, "a third task", INSTRUCTION.text]):
        add_demonstration(workspace, f"later{index}", text)
    old = fake_training(workspace)
    texts = (INSTRUCTION.text, NEW_TASK, "a third task")
    for text in texts:
        fake_practice(workspace, text)
    reinstruct_episodes(workspace, ["later3"], Instruction.parse(NEW_TASK))
    new = fake_training(workspace)
    assert new.model != old.model
    assert [TrainingRun.load(workspace, text).pretrain_request for text in texts] == [new, new, old]
