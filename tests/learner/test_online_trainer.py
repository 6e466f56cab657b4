"""The online trainer and its replay, opened directly on stored episodes."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from etude_core.schema.instruction import Instruction
from etude_core.transport.messages import Demonstrations, Pretrain
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.algorithms.sac import ACTOR_METRIC_NAMES, CRITIC_METRIC_NAMES, SacTrainer
from etude_learner.data.transitions import TransitionBatch
from examples.plugins.toy_plugins import RADIUS
from tests.support import toy_workspace
from tests.support.factories import INSTRUCTION, write_episode
from tests.support.trainer_factory import (
    load_policy,
    load_run_tensors,
    make_config,
    open_run,
    pretrain_policy,
    pretrain_slider,
)


@pytest.fixture
def pretraining(sources, encoder_name):
    return pretrain_slider(sources, encoder_name)


@pytest.mark.parametrize("reward", [None, "reward"])
def test_resumed_run_equals_an_uninterrupted_one(sources, encoder_name, reward):
    pretraining = pretrain_slider(sources, encoder_name, reward=reward)
    open_run(sources, pretraining, "resumed", "first")
    runs = ("resumed", "uninterrupted")
    updates = [open_run(sources, pretraining, run, "first", "second").publish_policy() for run in runs]
    assert updates[0].update_count == updates[1].update_count == 4 * pretraining.config.sac.utd_ratio
    torch.testing.assert_close(*(load_run_tensors(sources, run) for run in runs), rtol=0, atol=0)


def test_rollback_to_version_0_restores_the_pretrained_policy(sources, pretraining):
    open_run(sources, pretraining, "run", "first", "second")
    trainer = open_run(sources, pretraining, "run", "first", "second", keep_versions=True, restart_from=0)
    update = trainer.publish_policy()
    restored = load_file(sources.workspace.root / update.policy_path)
    assert update.version == 3
    torch.testing.assert_close(restored, load_file(sources.workspace.get_model_path("policy")), rtol=0, atol=0)


def test_rollback_to_a_practiced_version_restores_its_actor(sources, pretraining):
    def publish_actor(*episodes, **fields):
        update = open_run(sources, pretraining, "run", *episodes, keep_versions=True, **fields).publish_policy()
        return load_policy(sources, update.policy_path).actor.state_dict()

    expected = publish_actor("first")
    assert not torch.equal(publish_actor("first", "second")["net.0.weight"], expected["net.0.weight"])
    torch.testing.assert_close(publish_actor("first", "second", restart_from=1), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("outcome", "expected"), [("success", {(0.5, 1), (-0.5, 0)}), ("discarded", {(-0.5, 0)})])
def test_changed_label_reaches_the_replay(sources, pretraining, encoder_name, monkeypatch, outcome, expected):
    open_run(sources, pretraining, "run", "first")
    sources.workspace.episodes.relabel_episode("first", outcome)
    batches = []
    monkeypatch.setattr(SacTrainer, "update_critics", lambda _, batch: batches.append(batch))
    open_run(sources, pretraining, "run", "first", "second")
    rows = torch.cat([torch.column_stack([batch.action, batch.bc_weight.ceil()]) for batch in batches])
    demo_rows = {(1, math.ceil(pretraining.config.sac.operator_bc_weight))}
    if encoder_name == "layout":  # which also samples the pretraining buffer
        demo_rows.add((1, 1))
    assert set(map(tuple, rows.tolist())) == expected | demo_rows


def test_practice_changes_no_other_run_or_model(sources, pretraining):
    open_run(sources, pretraining, "other", "first").publish_policy()
    contents = {path: path.read_bytes() for path in sources.workspace.root.glob("[mr]*/**/*.safetensors")}
    open_run(sources, pretraining, "run", "first", "second").publish_policy()
    assert len(contents) == 5
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_replay_evicts_the_oldest_episode_and_resumes_without_journals(sources, pretraining, encoder_name):
    config = make_config(encoder_name, {"replay.capacity": 2})
    names = ("first", "second")
    open_run(sources, pretraining, "run", *names, config=config)
    for name in names:
        (sources.workspace.episodes.root / name / "journal.bin").unlink()
    resumed = open_run(sources, pretraining, "run", *names, config=config)
    assert [episode.trajectory.velocities[0, 0] for episode in resumed.replay.episodes] == [-0.5]
    assert resumed.publish_policy().update_count == 4 * config.sac.utd_ratio


def test_robot_that_joins_a_run_keeps_the_other_robots_episodes_in_replay(sources, pretraining):
    open_run(sources, pretraining, "run", "first")
    assert len(open_run(sources, pretraining, "run", "second").replay.episodes) == 2


def test_episode_in_which_no_decision_took_effect_is_skipped(sources, pretraining):
    write_episode(sources.workspace.episodes, "one-frame", [])
    write_episode(sources.workspace.episodes, "one-action", [0.5])
    update = open_run(sources, pretraining, "run", "one-frame", "one-action").publish_policy()
    assert (update.version, update.update_count) == (0, 0)


@pytest.mark.parametrize("num_critics", [2, 10])
def test_update_never_synchronizes_with_its_device(sources, pretraining, num_critics):
    """A CUDA graph requires this. Tensors on the meta device have no values, so reading one raises."""
    trainer = open_run(sources, pretraining, "run", "first")
    batch = trainer.replay.sample_batch()
    sac = trainer.sac.to("meta")
    sac.apply_gradients = lambda name, loss: loss.backward()
    with torch.device("meta"):
        sac.critics = CriticEnsemble(sac.actor, num_critics)
    for update in (sac.update_critics, sac.update_actor):
        update(TransitionBatch(*(column.to("meta") for column in batch)))
    assert all(parameter.grad.is_meta for parameter in sac.actor.parameters())


def test_ten_critics_all_train_and_resume(sources, encoder_name):
    pretraining = pretrain_slider(sources, encoder_name, values={"policy.num_critics": 10})
    before = open_run(sources, pretraining, "run", "first").sac.critics.online.weights[0]
    after = open_run(sources, pretraining, "run", "first", "second").sac.critics.online.weights[0]
    assert (after != before).flatten(1).any(1).tolist() == [True] * 10


@pytest.mark.parametrize(("warmup_steps", "actor_metric_names"), [(0, ACTOR_METRIC_NAMES), (1000, ())])
def test_metrics_of_the_updated_networks_are_returned_once(
    sources, pretraining, encoder_name, warmup_steps, actor_metric_names
):
    config = make_config(encoder_name, {"sac.warmup_steps": warmup_steps})
    trainer = open_run(sources, pretraining, "run", "first", config=config)
    metrics = trainer.publish_policy().metrics
    assert metrics.keys() == {*CRITIC_METRIC_NAMES, *actor_metric_names, "updates_per_second"}
    assert all(map(math.isfinite, metrics.values()))
    assert trainer.publish_policy().metrics == {}


def test_success_that_is_followed_by_failures_becomes_a_reference_trajectory(sources):
    pretraining = pretrain_slider(sources, "layout")
    write_episode(sources.workspace.episodes, "success", [0.8] * 9)
    config = make_config("layout", {"exploration.failure_streak_threshold": 2})
    instruction = Instruction.parse("another task")
    trainer = open_run(sources, pretraining, "run", "success", "first", instruction=instruction, config=config)
    trajectories = []
    for name in ("first", "second"):
        trainer.train_on_episode(name)
        trajectories.append(load_policy(sources, trainer.publish_policy().policy_path).spec.reference_trajectories)
    assert not trajectories[0]
    (trajectory,) = trajectories[1]
    displacement = np.ones(1)
    assert trajectory.compute_velocity(0, np.array(trajectory.poses[0]), displacement) == pytest.approx(0.8)
    assert trajectory.compute_velocity(0, np.array(trajectory.poses[0]) + 1, displacement) < 0.8
    assert trajectory.compute_velocity(10, np.zeros(1), displacement) is None


def test_only_a_task_with_no_demonstration_gets_wider_position_limits(sources, encoder_name):
    name = toy_workspace.make_toy_workspace(sources.workspace.root, 1).list_demonstrations()[0].episode
    request = Pretrain("policy", None, Demonstrations([name]), 2, config=make_config(encoder_name))
    pretrain_policy(sources, request)
    for instruction, margin in ((toy_workspace.INSTRUCTION, 10), (INSTRUCTION, 30)):  # of a range of 200
        update = open_run(sources, request, instruction.task_digest, instruction=instruction).publish_policy()
        space = load_policy(sources, update.policy_path).spec.robot.action_space
        assert space.high == pytest.approx([RADIUS + margin] * 2, abs=0.1)
