import re

import gymnasium
import numpy as np
import pytest

from etude_core.errors import EtudeError
from etude_core.schema.episode_records import SceneSeed
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace
from etude_robot.sim.gymnasium_robot.environment import GymnasiumRobot
from etude_robot.sim.gymnasium_robot.loader import load_environment
from tests.support.fakes import toy_environments
from tests.support.fakes.toy_environments import MOVEMENT_LIMIT, TIME_LIMIT_STEPS, PointEnvironment

IMAGE = np.zeros((8, 8, 3), np.uint8)


def make_environment(**attributes):
    environment = PointEnvironment()
    vars(environment).update(attributes)
    return environment


def override_observation(**fields):
    return {"make_observation": lambda: {"pixels": {"top": IMAGE}, "agent_pos": np.zeros(2)} | fields}


def test_movements_have_no_latency_and_are_scaled_to_the_box():
    environment = PointEnvironment()
    robot = GymnasiumRobot(environment, requires_expert=True)
    assert robot.spec.action_space == DeltaActionSpace(("axis_0", "axis_1"), (0.0, 0.0))
    assert (robot.spec.rate_hz, robot.spec.chunk_ticks, robot.spec.lead_ticks) == (20, 2, 0)
    assert robot.get_action() == pytest.approx([0.8, 0.8])
    robot.send(np.array([1.0, -0.5]))
    assert environment.received_actions[0] == pytest.approx([MOVEMENT_LIMIT, -MOVEMENT_LIMIT / 2])


@pytest.mark.parametrize(("scale", "has_position_actions"), [(100.0, False), (1.0, True)])
def test_a_wide_box_or_the_flag_selects_positions(scale, has_position_actions):
    environment = PointEnvironment(has_position_actions=True, scale=scale)
    environment.metadata |= {"gripper_axes": [1], "axis_names": ["x", "grip"]}
    spec = GymnasiumRobot(environment, has_position_actions).spec
    assert (spec.action_space.high, spec.gripper_axes, spec.state_names) == ((scale, scale), (1,), ("x", "grip"))
    assert (spec.chunk_ticks, spec.lead_ticks) == (4, 1)


def test_a_unit_box_that_excludes_the_start_position_is_widened():
    box = gymnasium.spaces.Box(-1, 1, (2,))
    environment = make_environment(action_space=box, **override_observation(agent_pos=[0.0, 1.16]))
    assert GymnasiumRobot(environment, has_position_actions=True).spec.action_space.high == (np.pi, np.pi)


def test_a_short_state_is_padded_and_an_odd_image_size_becomes_even():
    pixels = {"top": np.zeros((45, 63, 3), np.uint8)}
    robot = GymnasiumRobot(make_environment(**override_observation(agent_pos=[0.5], pixels=pixels)))
    assert robot.read().state.tolist() == [0.5, 0]
    assert robot.spec.cameras == (CameraSpec("top", 64, 46),)
    assert robot.capture_frames(required=True)["top"].image.shape == (46, 64, 3)


def test_frames_are_read_at_every_step_only_on_request():
    robot = GymnasiumRobot(PointEnvironment())
    for record_every_tick in (False, True):
        robot.reset_scene(SceneSeed("", 0, record_every_tick=record_every_tick))
        robot.send(np.zeros(2))
        assert bool(robot.capture_frames(required=False)) == record_every_tick
        assert not robot.capture_frames(required=False)


def test_scene_seeds_that_differ_only_above_32_bits_give_different_layouts():
    robot = GymnasiumRobot(environment := PointEnvironment())
    goals = []
    for seed in (0, 2**32, 0):
        robot.reset_scene(SceneSeed("", seed))
        goals.append(environment.goal.tolist())
    assert goals[0] == goals[2] != goals[1]


def test_truncation_and_termination_end_the_scene():
    rig = GymnasiumRobot(environment := PointEnvironment()).make_rig()
    for _ in range(TIME_LIMIT_STEPS):
        assert rig.get_scene_ending() is None
        rig.arm.send(np.zeros(2))
    assert rig.get_scene_ending() == "time_limit"
    rig.scene.reset_scene(SceneSeed("", 1))
    environment.step = lambda _: (environment.make_observation(), 0.0, True, False, {"is_success": False})
    rig.arm.send(np.zeros(2))
    assert (rig.get_scene_ending(), rig.scene.check_success()) == ("terminated", False)


@pytest.mark.parametrize(
    ("attributes", "expected_text"),
    [
        ({"action_space": gymnasium.spaces.Discrete(3)}, "action_space is Discrete(3); expected a Box"),
        ({"action_space": gymnasium.spaces.Box(-np.inf, np.inf, (2,))}, "finite bounds"),
        ({"action_space": gymnasium.spaces.Box(-9, 9, (3,))}, "expected at least 3 numbers"),
        ({"metadata": {}}, 'metadata["render_fps"] is missing'),
        ({"metadata": {"render_fps": 20, "axis_names": ["x", "x"]}}, "expected 2 different strings"),
        ({"reset": lambda seed: {}}, "the result of reset()"),
        ({"step": lambda action: (1, 2, 3, {})}, "the result of step() is a tuple of 4"),
        ({"step": lambda action: 1 / 0}, "step() raised ZeroDivisionError"),
        ({"make_observation": lambda: IMAGE}, "the observation is uint8 [8, 8, 3]"),
        (override_observation(pixels=IMAGE), "expected a dict of images"),
        (override_observation(pixels={"top": IMAGE / 255}), "is float64 [8, 8, 3]; expected uint8"),
        (override_observation(pixels={"../top": IMAGE}), "a camera's name is '../top'"),
        (override_observation(agent_pos=[np.nan, 0]), 'observation["agent_pos"] is [nan, 0.0]'),
        ({"has_expert": False}, 'info["expert_action"] is missing'),
        ({"make_info": lambda: {"expert_action": np.zeros(3)}}, "is float64 [3]; expected 2 finite numbers"),
        ({"make_info": lambda: {"expert_action": [0, 0], "is_success": None}}, 'info["is_success"] is missing'),
    ],
)
def test_a_broken_contract_is_named(attributes, expected_text):
    with pytest.raises(EtudeError, match=re.escape(expected_text)):
        GymnasiumRobot(make_environment(**attributes), requires_expert=True).send(np.zeros(2))


@pytest.mark.parametrize(
    ("function_name", "expected_text"),
    [
        ("missing", "has no function 'missing'"),
        ("make_failing_environment", "raised RuntimeError: no license (toy_environments.py, line"),
    ],
)
def test_an_environment_that_cannot_be_created_is_named(function_name, expected_text):
    with pytest.raises(EtudeError, match=re.escape(expected_text)):
        load_environment(f"{toy_environments.__name__}:{function_name}")
