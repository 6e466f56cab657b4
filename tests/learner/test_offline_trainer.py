"""Pretraining: its checks of the config, unusual demonstrations, and the report on its policy."""

import dataclasses
import math

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.schema.instruction import Instruction
from etude_learner.data.trajectory import Trajectory, select_phase_ticks
from etude_learner.perception.attention_plot import COLUMN_COUNT, PANEL_SIZE_PX
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.policy_evaluation import evaluate_policy
from tests.support.reaching_task import (
    IDLE_AXIS,
    REACH_INSTRUCTION,
    REACHER,
    make_observation,
    make_runner,
    pretrain_reacher,
    record_episode,
    record_episodes,
    sample_scene,
)
from tests.support.trainer_factory import load_policy, open_run

POLICY_PATH = "models/policy.safetensors"


def record_demonstrations(sources, count, **options):
    return record_episodes(sources.workspace.episodes, count, tick_count=6, **options)


def decode_png(content):
    assert content.startswith(b"\x89PNG")
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"policy.frozen_axes": ["left_*"]}, r"policy\.frozen_axes has 'left_\*', which matches none of x, y, z"),
        ({"policy.frozen_axes": ["x", "y", "grip*"]}, "No axis is left to move"),
        ({"perception.crops.side": [0, 0, 1, 1]}, r"perception\.crops\.side names no camera; the cameras are Top"),
    ],
)
def test_wrong_axis_or_camera_is_named_before_training(sources, values, expected_error):
    with pytest.raises(EtudeError, match=expected_error):
        pretrain_reacher(sources, record_demonstrations(sources, 1), values=values)
    assert not list(sources.workspace.root.glob("models/*"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, (IDLE_AXIS,)), ({"policy.freeze_idle_axes": False}, ()), ({"policy.frozen_axes": ["X"]}, (0, IDLE_AXIS))],
)
def test_frozen_axes_are_the_named_and_the_idle_ones(sources, values, expected):
    pretrain_reacher(sources, record_demonstrations(sources, 1), values=values)
    assert load_policy(sources, POLICY_PATH).spec.frozen_axes == expected


@pytest.mark.parametrize("head", ["direct", "flow"])
@pytest.mark.parametrize("chunk_ticks", [1, 4])
def test_demonstrations_of_another_decision_period_train(sources, encoder_name, head, chunk_ticks):
    values = {"decision_period_s": chunk_ticks / REACHER.rate_hz}
    names = record_demonstrations(sources, 1)
    pretraining = pretrain_reacher(sources, names, encoder_name, values, head=head, reward="reward")
    trainer = open_run(sources, pretraining, "run", *names, instruction=REACH_INSTRUCTION)
    assert trainer.replay.demonstrations[0].trajectory.durations.sum() == 6 / chunk_ticks
    runner = make_runner(sources, trainer.publish_policy().policy_path)
    observation = make_observation(sample_scene(0), spec=replace(REACHER, chunk_ticks=chunk_ticks))
    actions = runner.handle_observation(observation).actions
    assert actions.shape == (chunk_ticks, 4)
    assert np.isfinite(actions).all()
    with pytest.raises(EtudeError, match=f"chunk_ticks=2, expected {chunk_ticks}"):
        runner.handle_observation(replace(observation, spec=REACHER))


def test_hold_in_a_demonstration_does_not_change_its_trajectories(sources):
    episode = record_episode(sources.workspace.episodes, "episode", sample_scene(0), tick_count=8)
    hold_tick = replace(episode.ticks[3], mode="holding", motion=None, frame_times={})
    held_episode = dataclasses.replace(episode, ticks=[*episode.ticks[:3], hold_tick, hold_tick, *episode.ticks[3:]])
    expected, actual = (
        [Trajectory.from_episode(one, REACHER, ticks).velocities.tolist() for ticks in select_phase_ticks(one, 2)]
        for one in (episode, held_episode)
    )
    assert actual == expected
    assert len(actual) == 2


def test_demonstration_of_one_action_trains(sources, encoder_name):
    names = record_episodes(sources.workspace.episodes, 3, tick_count=1)
    pretrain_reacher(sources, names, encoder_name)
    assert np.isfinite(make_runner(sources).handle_observation(make_observation(sample_scene(9))).actions).all()


@pytest.mark.e2e
def test_each_task_gets_its_own_keypoints_and_a_new_instruction_those_of_the_nearest(sources):
    other_instruction = Instruction.parse("wave")
    names = record_demonstrations(sources, 4)
    names += record_demonstrations(sources, 1, first_seed=50, instruction=other_instruction)
    pretrain_reacher(sources, names)
    encoder = load_policy(sources, POLICY_PATH).observation_encoder
    assert encoder.detector.is_active.any((1, 2)).tolist() == [True, False]
    encode_text = sources.feature_cache.encoders.encode_text
    texts = (REACH_INSTRUCTION.text, other_instruction.text)
    assert [encoder.get_task_index("unknown", encode_text(text)) for text in texts] == [0, 1]


@pytest.mark.e2e
@pytest.mark.parametrize("kind", ["direct", "flow", "dsrl", "base"])
def test_report_has_errors_keypoint_counts_and_a_png(sources, encoder_name, kind):
    fields = {"head": kind}
    if kind == "base":
        (sources.workspace.root / "base.py").write_text(
            "class Policy:\n    def act(self, *_): return [[0.5] * 4] * 9\n"
        )
        fields = {"base": BasePolicySpec("plugin", "base.py:Policy")}
    pretraining = pretrain_reacher(sources, record_demonstrations(sources, 4), encoder_name, **fields)
    report = evaluate_policy(OfflineTrainer(pretraining, sources, "cpu"))
    errors = report.errors
    assert errors.episode_count == 1
    assert all(
        0 < error < 2 and math.isfinite(error) for error in (errors.policy, errors.other_frames, errors.mean_action)
    )
    if encoder_name == "keypoints":
        assert (
            report.keypoint_counts["Top"]
            == load_policy(sources, POLICY_PATH).observation_encoder.detector.is_active.sum()
            >= 2
        )
    else:
        assert report.keypoint_counts == {}
    image = decode_png(report.attention_png)
    assert image.shape == (2 * PANEL_SIZE_PX, COLUMN_COUNT * PANEL_SIZE_PX, 3)
    assert image.std() > 10


@pytest.mark.parametrize("demo_count", [1, 2])
def test_report_has_no_errors_with_too_few_demonstrations(sources, encoder_name, demo_count):
    pretraining = pretrain_reacher(sources, record_demonstrations(sources, demo_count), encoder_name)
    report = evaluate_policy(OfflineTrainer(pretraining, sources, "cpu"))
    assert report.errors is None
    assert report.keypoint_counts == ({"Top": 0} if encoder_name == "keypoints" else {})
    assert len(decode_png(report.attention_png)) == demo_count * PANEL_SIZE_PX
