"""The Koch emulator's layouts, success conditions and scripted policies, without real time or rendering."""

import itertools

import numpy as np
import pytest

from etude_robot.emulators.koch import objects
from etude_robot.emulators.koch.kinematics import compute_tcp_position, solve_inverse_kinematics
from etude_robot.emulators.koch.tasks import TASKS
from tests.support.koch_lockstep import RATE_HZ, LockstepKoch

pytestmark = pytest.mark.e2e


def run_script(robot, timeout_s=10):
    """Return whether the scripted policy succeeds within `timeout_s`."""
    for _ in range(round(timeout_s * RATE_HZ)):
        robot.step(robot.compute_expert_command())
        if robot.physics.succeeded:
            return True
    return False


@pytest.mark.parametrize("task", TASKS)
def test_script_succeeds_on_95_percent_of_layouts(task):
    robot = LockstepKoch(task)
    outcomes = []
    for seed in range(3 if task.startswith("press") else 20):  # the buttons do not move
        robot.reset(seed)
        outcomes.append(run_script(robot))
    assert np.mean(outcomes) >= 0.95


def test_pick_place_script_takes_over_after_a_disturbed_attempt():
    robot = LockstepKoch("pick-place")
    outcomes = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        robot.reset(seed)
        run_script(robot, timeout_s=rng.uniform(0.5, 4))
        velocity = np.pad(rng.uniform(-1, 1, 6) * [0.3, 0.3, 0.3, 0.5, 0.5, 1.5], (0, 6))  # rad/s
        for _ in range(RATE_HZ // 2):
            robot.step(robot.command + velocity / RATE_HZ)
        outcomes.append(run_script(robot, timeout_s=12))
    assert sum(outcomes) >= 11


def test_pick_place_requires_release():
    robot = LockstepKoch("pick-place")
    data = robot.physics.data
    while objects.compute_cube_pad_distance(data) > 0.03:
        robot.step(robot.compute_expert_command())
    for _ in range(2 * RATE_HZ):
        command = robot.compute_expert_command()
        command[5] = 0
        robot.step(command)
    assert objects.get_object_height(data, "cube") < 0.018
    assert not robot.physics.succeeded
    assert run_script(robot, timeout_s=2)


def test_layouts_span_their_range_and_touch_only_the_table():
    robot = LockstepKoch("push-cube")
    data = robot.physics.data
    geoms = {robot.physics.model.body(name).geomadr[0] for name in ("cube", "pillar")}
    offsets = []
    for seed in range(300):
        robot.reset(seed)
        robot.step(robot.command)
        assert not robot.physics.succeeded
        assert all(data.geom("table").id in pair for pair in data.contact.geom if not geoms.isdisjoint(pair))
        offsets.append([objects.get_object_position(data, name) - at for name, at in objects.START_CENTERS_M.items()])
    coordinates = np.array(offsets).view(float)
    np.testing.assert_allclose(coordinates.min(0), -0.06, atol=0.004)
    np.testing.assert_allclose(coordinates.max(0), 0.06, atol=0.004)


def test_kinematics_agree_with_the_scene():
    robot = LockstepKoch("pick-place")
    for position in itertools.product((0.09, 0.22), (0.01, 0.245), (0.008, 0.06)):
        angles = solve_inverse_kinematics("left", np.array(position), gripper_angle=0)
        robot.reset(seed=0, pose=angles)
        np.testing.assert_allclose(compute_tcp_position("left", angles), position, atol=1e-9)
        np.testing.assert_allclose(robot.physics.data.site("left_tip").xpos, position, atol=1e-6)
