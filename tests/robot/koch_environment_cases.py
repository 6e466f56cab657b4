"""The lock-step Gymnasium environment, and the emulator's cameras and lighting as seen through it.

`test_koch_environment.py` runs these in a process of their own.
"""

import contextlib
import itertools

import numpy as np
import pytest

from benchmarks.environments.koch import make_cartesian_env, make_joint_env
from etude.session.initial_state_check import InitialStateCheck
from etude_calibration.camera_shift import MAX_SHIFT_FRACTION, measure_image_shift
from etude_robot.emulators.common.lighting import sample_lighting
from etude_robot.emulators.common.rendering import SceneRenderer
from etude_robot.emulators.koch.objects import START_CENTERS_M, START_RANGE_M


@pytest.mark.parametrize("make_env", [make_joint_env, make_cartesian_env])
def test_expert_actions_succeed_without_rendering(make_env, monkeypatch):
    monkeypatch.delattr(SceneRenderer, "render_image")
    env = make_env()
    durations_s = []
    for seed in range(5):
        observation, info = env.reset(seed=seed)
        np.testing.assert_allclose(info["expert_action"], observation["agent_pos"], atol=3)
        terminated = False
        while not terminated:
            assert env.action_space.contains(info["expert_action"])
            observation, _, terminated, truncated, info = env.step(info["expert_action"])
            assert not truncated
        assert info["is_success"]
        durations_s.append(env.robot.tick_count / env.metadata["render_fps"])
    assert 5 <= np.median(durations_s) <= 7


def test_idle_episode_is_truncated_and_images_keep_their_own_state():
    with make_joint_env() as env:
        expected = dict(env.reset(seed=3)[0]["pixels"])
        observation, _ = env.reset(seed=3)
        endings = [env.step(observation["agent_pos"])[2:4] for _ in range(300)]
        assert endings == [(False, False)] * 299 + [(False, True)]
        assert not np.array_equal(env.reset(seed=4)[0]["pixels"]["top"], expected["top"])
        np.testing.assert_equal(dict(observation["pixels"]), expected)
        assert {camera: image.shape for camera, image in expected.items()} == {
            "top": (120, 160, 3),
            "wrist": (120, 160, 3),
        }


@pytest.mark.parametrize("make_env", [make_joint_env, make_cartesian_env])
def test_wrist_camera_sees_every_cube_position_and_the_fingertips(make_env):
    env = make_env()
    env.reset(seed=0)
    robot = env.robot
    camera = robot.physics.data.camera("wrist")
    half_height = np.tan(np.radians(robot.physics.model.camera("wrist").fovy[0] / 2))
    corners = [
        START_CENTERS_M["cube"] + (START_RANGE_M + 0.012) * complex(*signs)
        for signs in itertools.product((-1, 1), repeat=2)
    ]
    points = [*((corner.real, corner.imag, 0.012) for corner in corners), robot.physics.data.site("left_tip").xpos]
    right, up, back = ((np.array(points) - camera.xpos) @ camera.xmat.reshape(3, 3)).T
    assert (np.abs(up) < -back * half_height).all()
    assert (np.abs(right) < -back * half_height * 4 / 3).all()


def test_other_lighting_lies_outside_the_training_range():
    def compute_deviations(range_name):
        gains = np.array([sample_lighting(range_name, seed, 3).channel_gains for seed in range(200)])
        brightness = gains.mean(-1, keepdims=True)
        return np.abs(brightness - 1), np.abs(gains / brightness - 1).max(-1)

    gain, tint = compute_deviations("training")
    assert (gain.max(), tint.max()) == pytest.approx((0.2, 0.05), abs=0.005)
    gain, tint = compute_deviations("other")
    assert (gain.min(), gain.max(), tint.min()) == pytest.approx((0.25, 0.35, 0.1))
    assert np.max(compute_deviations("constant")[0]) == 0


def test_camera_checks_ignore_lighting_but_detect_a_changed_scene():
    physics = make_joint_env(image_size=(320, 240)).robot.physics
    with contextlib.closing(SceneRenderer(physics.model)) as renderer:

        def render_images(range_name, seed):
            renderer.set_state(physics.data.qpos, sample_lighting(range_name, seed, 3))
            return {camera: renderer.render_image(camera, 97 * seed) for camera in ("top", "side", "wrist")}

        check = InitialStateCheck()
        check.add_reference_images(reference := render_images("training", 0))
        for range_name, seed in itertools.product(("training", "other"), range(1, 13)):
            images = render_images(range_name, seed)
            assert check.find_mismatched_camera(images) is None, (range_name, seed)
            if seed < 4:
                assert measure_image_shift(reference["top"], images["top"]) < MAX_SHIFT_FRACTION / 3
        physics.data.joint("cube").qpos[:2] = 0.27, 0
        assert check.find_mismatched_camera(render_images("other", 1)) is not None
