"""The Koch safety filter, checked against its limits and against MuJoCo's collision detection."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etude_core.config.rig_config import load_rig_config
from etude_core.schema.episode_records import ControllerInputs, ScheduledChunk
from etude_core.storage.workspace import Workspace
from etude_robot.control import safety_filter
from etude_robot.control.controller import Controller
from etude_robot.control.interpolation_buffer import InterpolationBuffer
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.koch.arms import KochArms
from etude_robot.drivers.koch.calibration import RADIANS_PER_COUNT, Calibration, MotorCalibration
from etude_robot.drivers.koch.kinematics import compute_clearance_margins
from etude_robot.emulators.koch.dynamixel_servo import EmulatedServo
from etude_robot.emulators.koch.initial_state import make_calibration
from etude_robot.emulators.koch.simulation import KochSimulation
from etude_robot.emulators.koch.tasks import READY_POSE_RAD, TASKS
from etude_robot.rigs.koch import make_koch_spec
from tests.support.cli_driver import run_etude
from tests.support.factories import make_start_command

CALIBRATION = make_calibration("left_follower")
SCALE, OFFSET = (
    np.tile(part, 2) for part in CALIBRATION.compute_angle_transform(CALIBRATION.compute_nominal_geometry())
)
HOME = (np.tile(READY_POSE_RAD, 2) - OFFSET) / SCALE


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("rig"))
    run_etude(workspace.root, "init", "koch-emulated")
    config = load_rig_config(workspace.rig_config_path)
    return make_koch_spec(config, KochArms(workspace, config))


@pytest.fixture(scope="module")
def simulation():
    return KochSimulation(32, 32)


target_strategy = st.lists(st.one_of(st.floats(-130, 130), st.floats(-40, 40)), min_size=12, max_size=12)
invalid_value_strategy = st.sampled_from([None] * 6 + [math.nan, math.inf, 1e300])


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(target_strategy, invalid_value_strategy, st.sampled_from([0] * 8 + [1, math.nan])),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_no_input_violates_position_speed_or_clearance_limits(spec, script, by_policy):
    controller = Controller(spec)
    state = HOME
    now = 0.0
    command = make_start_command("practice" if by_policy else "demonstration")
    for target, invalid_value, state_age_s in script:
        target = tuple(target if invalid_value is None else [invalid_value, *target[1:]])
        for _ in range(30):
            now += 1 / 30
            chunks = (
                ScheduledChunk(
                    generation=controller.generation, first_step=0, actions=(target,) * 130, policy_version=0
                ),
            )
            motion = controller.run_tick(
                ControllerInputs(
                    time=now,
                    state=tuple(state),
                    state_time=now - state_age_s,
                    command=command,
                    scheduled_chunks=chunks,
                    operator_action=target,
                )
            ).motion
            command = None
            if motion:
                assert state_age_s == 0
                assert (np.abs(motion.sent_action - state) <= np.array(spec.action_space.max_step) + 1e-9).all()
                state = np.array(motion.sent_action)
                assert (spec.action_space.low <= state).all()
                assert (state <= spec.action_space.high).all()
                assert compute_clearance_margins(spec.clearance, state).min() >= -1e-12


@pytest.mark.parametrize("is_filtered", [True, False])
@pytest.mark.e2e
def test_filter_prevents_table_and_arm_collisions_in_mujoco(spec, simulation, is_filtered):
    import mujoco

    model = simulation.model
    data = mujoco.MjData(simulation.model)
    rng = np.random.default_rng(0)
    left = model.body("left").id
    right = model.body("right").id
    state = HOME
    contacts = set()
    for _ in range(60):
        target = rng.uniform(spec.action_space.low, spec.action_space.high)
        target[[0, 6]] = rng.uniform([0, -60], [60, 0])  # towards each other
        for _ in range(40):
            state = (
                safety_filter.filter_action(spec, tuple(target), state)
                if is_filtered
                else spec.action_space.limit_action(target, state)
            )
            data.qpos[:12] = SCALE * state + OFFSET
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            for pair in model.body_rootid[model.geom_bodyid[data.contact.geom]].tolist():
                if set(pair) in ({0, left}, {0, right}, {left, right}):
                    contacts.add("table" if 0 in pair else "arm")
    assert contacts == (set() if is_filtered else {"table", "arm"})


@given(st.integers(0, 4095), st.integers(-1400, 1400), st.integers(-1400, 1400), st.sampled_from([0, 1]))
def test_joint_across_encoder_wrap_does_not_rotate_a_full_revolution(
    mounting_counts, boot_counts, goal_counts, drive_mode
):
    direction = 1 - 2 * drive_mode
    calibration = Calibration(
        (
            MotorCalibration(
                id=1,
                drive_mode=drive_mode,
                homing_offset=2047 - direction * mounting_counts % 4096,
                range_min=647,
                range_max=3447,
            ),
        )
        * 6
    )
    servo = EmulatedServo(reg.XL330_M288, mounting_counts, direction * boot_counts * RADIANS_PER_COUNT)
    servo[reg.DRIVE_MODE] = drive_mode
    servo[reg.OPERATING_MODE] = reg.EXTENDED_POSITION_MODE
    servo[reg.HOMING_OFFSET] = calibration.homing_offsets[0]
    servo.reboot()
    reported_positions = np.full(6, reg.PRESENT_POSITION.unpack(servo.read(0, 140)[1]))
    revolution_offsets = calibration.compute_revolution_offset(reported_positions)
    assert calibration.normalize_positions(reported_positions + revolution_offsets)[0] == pytest.approx(
        boot_counts / 14
    )
    servo.write(
        reg.GOAL_POSITION.address,
        reg.GOAL_POSITION.pack(
            int((calibration.denormalize_values(np.full(6, goal_counts / 14)) - revolution_offsets)[0])
        ),
    )
    assert servo.goal_angle == pytest.approx(direction * goal_counts * RADIANS_PER_COUNT)


@pytest.mark.parametrize("task", TASKS)
def test_filtered_demonstration_succeeds_and_idle_arm_does_not(spec, task):
    simulation = KochSimulation(32, 32)
    state = HOME
    followers, leaders = (sum(list(simulation.servos.values())[i : i + 2], []) for i in (0, 2))  # noqa: RUF017
    simulation.task = task
    simulation.data.qpos[:12] = np.tile(READY_POSE_RAD, 2)
    for follower, leader, angle in zip(followers, leaders, np.tile(READY_POSE_RAD, 2), strict=True):
        follower[reg.TORQUE_ENABLE] = 1
        follower.setpoint = angle
        leader.angle = angle
    for step in range(1800):
        if step == 100:
            assert not simulation.succeeded
            simulation.start_demonstration()
        if step % 7 == 0:
            state = safety_filter.filter_action(
                spec, tuple(([leader.angle for leader in leaders] - OFFSET) / SCALE), state
            )
            for follower, angle in zip(followers, SCALE * state + OFFSET, strict=True):
                follower.goal_angle = angle
        simulation.step(0)
    assert simulation.succeeded


def test_interpolation_buffer_interpolates_and_clamps():
    history = InterpolationBuffer()
    for time in (1.0, 2.0, 4.0):
        history.add_sample(time, np.array([time**2]))
    assert [history.interpolate_at(time)[0] for time in (0, 1.5, 3, 4, 9)] == [1, 2.5, 10, 16, 16]
