"""The policy runner on the reaching task: its agreement with the learner, its exploration and its memory."""

import gc
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace

from etude_core.encoders.frame_cache import FrameCache, preprocess_frames
from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import CameraSpec
from etude_core.transport.messages import EndOfEpisode, UsePolicy
from etude_policy.models.policy import Policy
from tests.support.reaching_task import (
    GRIPPER_AXIS,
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
from tests.support.reference_actions import compute_learner_velocities
from tests.support.trainer_factory import load_policy, make_sources, open_run

POLICY_PATH = "models/policy.safetensors"
CROP_BOX = (0.125, 0.25, 0.875, 0.875)
SCENE = sample_scene(500)


@pytest.fixture
def sources(tiny_encoder, tmp_path):
    return make_sources(Encoders(tiny_encoder, tmp_path / "cache", "cpu"), tmp_path)


def pretrain_briefly(sources, encoder_name, demo_count=3, **options):
    names = record_episodes(sources.workspace.episodes, demo_count, tick_count=8)
    return pretrain_reacher(sources, names, encoder_name, **options)


def publish_for_practice(sources, pretraining, *names):
    return open_run(sources, pretraining, "run", *names, instruction=REACH_INSTRUCTION).publish_policy().policy_path


def request_practice_actions(runner, seeds=range(8)):
    """Return the first actions [seed, chunk_ticks, action_dim] of a practice episode with each of `seeds`."""
    observations = [make_observation(SCENE, episode=f"e{seed}", purpose="practice", seed=seed) for seed in seeds]
    return np.array([runner.handle_observation(observation).actions for observation in observations])


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("encoder_name", "crops"), [("keypoints", {}), ("keypoints", {"top": CROP_BOX}), ("layout", {})]
)
def test_runner_and_learner_get_the_same_inputs_and_actions_in_practice(sources, encoder_name, crops):
    pretrain_briefly(sources, encoder_name, values={"perception.crops": crops}, steps=30)
    workspace = sources.workspace
    policy = load_policy(sources, POLICY_PATH)
    policy.update_spec(exploration_scale=0.0)
    policy.save(workspace.root / POLICY_PATH)
    episode = record_episode(workspace.episodes, "practice", SCENE, "practice", make_runner(sources), tick_count=8)
    velocities = compute_learner_velocities(policy, episode, workspace, sources.feature_cache.encoders)
    np.testing.assert_allclose(velocities[:-1], episode.sent_actions[:: REACHER.chunk_ticks], atol=1e-5)
    if encoder_name == "keypoints":
        assert policy.actor.net[0].weight[:, policy.observation_encoder.layout.visual].any()
        live_images = [{"Top": SCENE.render_frame(tick.inputs.state[:2])} for tick in episode.observed_ticks]
        expected = [preprocess_frames(images, 56, crops) for images in live_images]
        np.testing.assert_array_equal(FrameCache(workspace.cache_directory, 56, crops).get(episode), expected)


def test_frames_are_cached_separately_for_each_crop_and_size(sources):
    episode = record_episode(sources.workspace.episodes, "episode", SCENE, tick_count=2)
    _, images = next(episode.iter_observations())
    frames = images["Top"]
    cache_directory = sources.workspace.cache_directory
    np.testing.assert_array_equal(FrameCache(cache_directory, 112, {}).get(episode)[0, 0], frames)
    for box, expected in (((0.5, 0.25, 1, 0.75), frames[28:84, 56:]), ((0, 0, 0.5, 0.5), frames[:56, :56])):
        np.testing.assert_array_equal(FrameCache(cache_directory, 56, {"top": box}).get(episode)[0, 0], expected)
    assert FrameCache(cache_directory, 56, {}).get(episode).shape == (2, 1, 56, 56, 3)


@pytest.mark.e2e
@pytest.mark.parametrize("head", ["direct", "flow", "dsrl"])
def test_exploration_changes_neither_the_gripper_nor_an_idle_axis(sources, head):
    pretraining = pretrain_briefly(sources, "keypoints", 1, head=head)
    runner = make_runner(sources, publish_for_practice(sources, pretraining, "demonstration-000"))
    actions = request_practice_actions(runner)
    evaluation_actions = runner.handle_observation(make_observation(SCENE)).actions
    assert actions[..., :2].std(0).min() > 1e-3
    # A steered flow head couples its axes, so the noise on the others reaches the gripper.
    assert abs(actions - evaluation_actions)[..., GRIPPER_AXIS].max() < (0.1 if head == "dsrl" else 1e-6)
    assert not actions[..., IDLE_AXIS].any()
    assert not evaluation_actions[..., IDLE_AXIS].any()


@pytest.mark.e2e
@pytest.mark.parametrize("head", ["direct", "flow", "dsrl"])
def test_frozen_axis_never_moves_though_the_demonstrations_move_it(sources, encoder_name, head):
    values = {"policy.frozen_axes": ["Y"], "exploration.failure_streak_threshold": 1}
    pretraining = pretrain_briefly(sources, encoder_name, 1, values=values, head=head)
    record_episode(sources.workspace.episodes, "failure", SCENE, "practice", tick_count=4)
    sources.workspace.episodes.relabel_episode("failure", "failure")  # the layout encoder then replays a demonstration
    for path in (POLICY_PATH, publish_for_practice(sources, pretraining, "failure")):
        actions = request_practice_actions(make_runner(sources, path))
        assert actions[..., 0].any()
        assert not actions[..., 1].any()


@pytest.mark.e2e
def test_restarted_runner_acts_alike_once_the_first_observation_is_resent(sources, encoder_name):
    pretrain_briefly(sources, encoder_name, steps=30)
    first = make_observation(SCENE)
    later = make_observation(SCENE, (*SCENE.positions[0], 0, -1), step=6)
    resent = replace(first, first_step=None, is_resent=True)
    original, restarted = make_runner(sources), make_runner(sources)
    original.handle_observation(first)
    assert original.handle_observation(resent) is restarted.handle_observation(resent) is None
    np.testing.assert_array_equal(*(runner.handle_observation(later).actions for runner in (original, restarted)))


@pytest.mark.e2e
def test_images_are_matched_to_cameras_by_name(sources):
    pretrain_briefly(sources, "keypoints", 1)
    cameras = (*REACHER.cameras, CameraSpec("wrist", 112, 112))
    robot = replace(REACHER, cameras=cameras)
    policy = Policy(replace(load_policy(sources, POLICY_PATH).spec, robot=robot))
    policy.observation_encoder.detector.is_active.fill_(True)
    policy.actor.net[0].reset_parameters()
    policy.save(sources.workspace.root / "two-cameras.safetensors")
    runner = make_runner(sources)
    runner.use_policy(UsePolicy("two-cameras.safetensors"))

    def request_actions(episode, spec=robot, **images):
        return runner.handle_observation(make_observation(SCENE, episode=episode, spec=spec, images=images)).actions

    top, wrist = SCENE.render_frame(), sample_scene(501).render_frame()
    expected = request_actions("a", Top=top, wrist=wrist)
    np.testing.assert_array_equal(request_actions("b", wrist=wrist, Top=top), expected)
    assert not np.array_equal(request_actions("c", Top=wrist, wrist=top), expected)
    with pytest.raises(EtudeError, match="another robot, and this one has cameras="):
        request_actions("d", replace(robot, cameras=cameras[::-1]), Top=top, wrist=wrist)


@pytest.mark.e2e
def test_memory_is_constant_in_an_episode_that_is_not_recorded(sources, encoder_name):
    pretrain_briefly(sources, encoder_name, 1)
    runner = make_runner(sources)

    def measure_growth_bytes(episode, is_recorded):
        observation = make_observation(SCENE, episode=episode, purpose="practice", is_recorded=is_recorded)
        runner.handle_observation(observation)
        tracemalloc.start()
        for step in range(1, 41):
            runner.handle_observation(replace(observation, step=step))
        gc.collect()
        growth_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        runner.end_episode(EndOfEpisode("robot", episode))
        return growth_bytes

    assert measure_growth_bytes("recorded", True) > 20 * measure_growth_bytes("unrecorded", False)
    assert list(sources.workspace.cache_directory.glob("**/recorded.safetensors"))
    assert not list(sources.workspace.cache_directory.glob("**/unrecorded.safetensors"))
