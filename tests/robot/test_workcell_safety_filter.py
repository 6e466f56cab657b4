"""The workcell safety filter with the trajectory generator, on an arm with no tracking error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from etude_core.config.rig_config import RigConfig
from etude_core.config.rigs.industrial import WorkcellSettings
from etude_core.schema.episode_records import ControllerInputs, ModeCommand, ResetCommand, ScheduledChunk
from etude_robot.control.controller import Controller
from etude_robot.control.workcell_safety_filter import MAX_TRACKING_LAG_S, SINGULARITY_STOP_THRESHOLD
from etude_robot.drivers.flexiv.pose_conversion import matrix_to_rdk_pose, rdk_pose_to_matrix
from etude_robot.drivers.industrial.backend import get_joint_rate_limits
from etude_robot.drivers.industrial.kinematic_models import KINEMATIC_MODELS, LR_MATE, RIZON
from etude_robot.drivers.industrial.kinematics import (
    Kinematics,
    compute_min_singular_value,
    compute_rotation_angle,
    matrix_to_xyzwpr,
    xyzwpr_to_matrix,
)
from etude_robot.drivers.industrial.trajectory_generator import TrajectoryGenerator
from etude_robot.drivers.industrial.workcell import POSE_AXES, WRENCH_AXES, get_joint_names, make_workcell
from etude_robot.rigs.industrial import make_industrial_spec
from tests.support.factories import make_start_command

CYCLE_PERIOD_S = 0.008
CYCLES_PER_TICK = 6
TCP_OFFSET_MM = (0, 0, 150)


class WorkcellHarness:
    """The box extends `box_radius_mm`, and each joint's range `joint_radius_deg`, around the initial pose."""

    def __init__(
        self, kind="fanuc", actions="cartesian", box_radius_mm=40, joint_radius_deg=None, joints=None, **limits
    ):
        self.kinematics = Kinematics(KINEMATIC_MODELS[kind], TCP_OFFSET_MM)
        joints = np.array(joints or self.kinematics.model.rest_pose, float)
        box = [
            (center - box_radius_mm, center + box_radius_mm) for center in self.kinematics.compute_tcp_pose(joints)[:3]
        ]
        self.config = RigConfig(
            kind,
            rate_hz=1 / CYCLE_PERIOD_S / CYCLES_PER_TICK,
            cell=WorkcellSettings(*box, TCP_OFFSET_MM, actions=actions, **limits),
        )
        self.workcell = make_workcell(self.config)
        if joint_radius_deg:
            self.workcell = replace(
                self.workcell, joint_low=tuple(joints - joint_radius_deg), joint_high=tuple(joints + joint_radius_deg)
            )
        self.spec = make_industrial_spec(self.config, self.workcell)
        self.controller = Controller(self.spec)
        self.generator = TrajectoryGenerator(
            workcell=self.workcell,
            joints=joints,
            period_s=CYCLE_PERIOD_S,
            rate_limits=get_joint_rate_limits(self.config, len(joints)),
        )
        self.path = [joints] * 3
        self.force = (0, 0, 0)
        self.is_blocked = False
        self.time = 0.0
        self.step_count = 0

    @property
    def pose(self):
        return self.kinematics.compute_tcp_pose(self.path[-1])

    def run_tick(self, command=None, action=None, **inputs):
        self.time += CYCLE_PERIOD_S * CYCLES_PER_TICK
        names = (*POSE_AXES, *get_joint_names(self.workcell), *WRENCH_AXES[:3])
        values_by_name = dict(zip(names, (*self.pose, *self.path[-1], *self.force), strict=True))
        state = tuple(values_by_name.get(name, 0.0) for name in self.spec.state_names)
        chunks = (
            ()
            if action is None
            else (
                ScheduledChunk(
                    generation=self.controller.generation,
                    first_step=self.step_count,
                    actions=(tuple(action),),
                    policy_version=0,
                ),
            )
        )
        self.outputs = self.controller.run_tick(
            ControllerInputs(
                time=self.time, state=state, state_time=self.time, command=command, scheduled_chunks=chunks, **inputs
            )
        )
        self.step_count = self.outputs.step + bool(self.outputs.motion)
        if self.outputs.motion:
            self.generator.set_target(np.array(self.outputs.motion.joints))
        else:
            self.generator.stop_motion()
        if not self.is_blocked:
            self.path += [self.generator.step() for _ in range(CYCLES_PER_TICK)]
        return self.outputs

    def teleoperate(self, velocity, tick_count):
        self.run_tick(ModeCommand("teleoperate"), operator_action=(0,) * 7)
        for _ in range(tick_count):
            self.run_tick(operator_action=(*velocity, *[0] * (7 - len(velocity))))

    def finish_path(self):
        while self.generator.is_moving:
            self.path.append(self.generator.step())
        return np.array([*self.path, *self.path[-1:] * 3])


fraction_strategy = st.lists(
    st.one_of(st.sampled_from([-1.0, 1.0, 0.0, 1e6]), st.floats(-2, 2)), min_size=8, max_size=8
)
segment_strategy = st.tuples(
    st.sampled_from(["policy", "policy", "operator", "hold", "process_exit"]), fraction_strategy, st.integers(1, 14)
)


@pytest.mark.parametrize("actions", ["cartesian", "joints"])
@pytest.mark.parametrize("kind", KINEMATIC_MODELS)
@settings(max_examples=25)
@given(
    st.sampled_from([(25, 150), (60, 500)]),
    st.sampled_from([3, 20]),
    st.lists(segment_strategy, min_size=4, max_size=7),
)
def test_no_action_violates_a_limit_including_braking(kind, actions, size, joint_radius_deg, script):
    box_radius_mm, speed = size
    harness = WorkcellHarness(
        kind, actions, box_radius_mm, joint_radius_deg, tool_speed_mm_s=speed, joint_speed_deg_s=speed / 5
    )
    space = harness.spec.action_space
    workcell = harness.workcell
    zero_velocity = (0,) * 7
    center = np.add(space.high, space.low) / 2
    half_range = np.subtract(space.high, space.low) / 2
    harness.run_tick(make_start_command(max_steps=1000))
    for source, fractions, tick_count in script:
        if source == "process_exit":  # the robot's process dies, and the driver brakes at once
            harness.generator.stop_motion()
            break
        harness.run_tick(ModeCommand("hold" if source == "hold" else "resume"), operator_action=zero_velocity)
        harness.run_tick(
            ModeCommand("take_over" if source == "operator" else "hand_back"), operator_action=zero_velocity
        )
        for _ in range(tick_count):
            harness.run_tick(
                action=center + half_range * fractions[: len(half_range)], operator_action=tuple(fractions[:7])
            )
        assert harness.controller.mode != "fault"

    path = harness.finish_path()
    frames = harness.kinematics.compute_tcp_frame(path)
    tcp_positions = frames[:, :3, 3]
    assert ((workcell.low <= tcp_positions) & (tcp_positions <= workcell.high)).all()
    assert ((workcell.joint_low <= path) & (path <= workcell.joint_high)).all()
    assert np.linalg.norm(np.diff(tcp_positions, axis=0), axis=1).max() / CYCLE_PERIOD_S <= speed
    assert compute_rotation_angle(frames[:-1], frames[1:]).max() / CYCLE_PERIOD_S <= workcell.angular_speed
    for order, limit in enumerate(get_joint_rate_limits(harness.config, path.shape[1]), 1):
        assert (np.abs(np.diff(path, order, axis=0)) / CYCLE_PERIOD_S**order <= 1.0001 * limit).all()


@pytest.mark.parametrize("kind", KINEMATIC_MODELS)
def test_trajectory_generator_enforces_the_box_without_the_filter(kind):
    harness = WorkcellHarness(kind)
    rng = np.random.default_rng(0)
    for _ in range(150):
        harness.generator.set_target(harness.path[0] + rng.uniform(-6, 6, len(harness.path[0])))
        harness.path += [harness.generator.step() for _ in range(rng.integers(1, 40))]
    offsets = np.abs(
        harness.kinematics.compute_tcp_frame(harness.finish_path())[:, :3, 3]
        - harness.kinematics.compute_tcp_pose(harness.path[0])[:3]
    )
    assert 30 < offsets.max() <= 40


@pytest.mark.parametrize("actions", ["cartesian", "joints"])
@pytest.mark.parametrize("kind", KINEMATIC_MODELS)
def test_tcp_slides_along_a_wall_without_rotating(kind, actions):
    harness = WorkcellHarness(kind, actions)
    initial_pose = harness.pose
    harness.teleoperate((1, 0.4, 0), 50)
    assert harness.pose - initial_pose == pytest.approx((38, 38, 0, 0, 0, 0), abs=1)


@pytest.mark.parametrize("kind", KINEMATIC_MODELS)
def test_reset_ends_on_arrival(kind):
    harness = WorkcellHarness(kind)
    home = (*harness.pose + np.array([20, -10, 15, 5, -4, 10]), 100)
    harness.run_tick(ResetCommand(pose=home))
    while harness.controller.mode == "resetting":
        harness.run_tick()
    assert (harness.controller.stop_reason, harness.pose) == ("", pytest.approx(home[:6], abs=1))


def test_tcp_stops_before_a_singularity_and_can_retreat():
    harness = WorkcellHarness(box_radius_mm=2000, joints=(0, 35, 30, 0, -60, 0))
    harness.teleoperate((1, 0, 0), 70)
    speeds = np.diff(harness.kinematics.compute_tcp_frame(np.array(harness.path))[:, 0, 3]) / CYCLE_PERIOD_S
    singular_values = np.array(
        [
            compute_min_singular_value(harness.kinematics.compute_frame_and_jacobian(joints)[1])
            for joints in harness.path[1:]
        ]
    )
    assert speeds.max() > 90
    assert speeds[singular_values < 0.06].max() < 30
    assert 0.8 * SINGULARITY_STOP_THRESHOLD < singular_values.min() < 0.06
    max_x = harness.pose[0]
    harness.teleoperate((-1, 0, 0), 30)
    assert harness.pose[0] < max_x - 40


@pytest.mark.parametrize("actions", ["cartesian", "joints"])
def test_contact_blocks_only_motion_into_the_surface(actions):
    harness = WorkcellHarness("flexiv", actions)
    initial_pose = harness.pose
    harness.force = (0, 0, 20)
    harness.teleoperate((0.5, 0, -1), 8)
    assert (harness.pose - initial_pose)[0] > 5
    assert (harness.pose - initial_pose)[2] > -0.1
    harness.teleoperate((0, 0, 1), 8)
    assert (harness.pose - initial_pose)[2] > 10


def test_target_lead_is_bounded_for_a_blocked_arm():
    harness = WorkcellHarness(box_radius_mm=300)
    initial_pose = harness.pose
    harness.is_blocked = True
    harness.teleoperate((0, 1, 0), 100)
    assert (
        harness.outputs.motion.sent_action[1] - initial_pose[1] < 2 * MAX_TRACKING_LAG_S * harness.workcell.tool_speed
    )


def test_initial_tilt_is_kept_and_leaving_the_box_is_a_fault():
    harness = WorkcellHarness(joints=(0, 20, -15, 0, -10, 0))
    harness.teleoperate((), 5)
    assert abs(harness.pose[4]) > harness.config.cell.tilt_deg
    assert np.ptp(harness.path, axis=0).max() == 0
    harness.path.append(harness.path[-1] + np.array([10, 0, 0, 0, 0, 0]))
    harness.is_blocked = True
    assert harness.run_tick(operator_action=(0, -1, 0, 0, 0, 0, 0)).motion is None
    assert "outside the box along y" in harness.run_tick(ModeCommand("resume")).rejection_reason


def test_stop_reason_tracks_the_fault_and_clearing_causes_no_motion():
    harness = WorkcellHarness()
    harness.teleoperate((1,), 3)
    for cause in ("It has stopped.", "The fence is open."):
        harness.run_tick(ModeCommand("clear"), fault=cause)
        assert harness.controller.stop_reason == cause
    assert harness.run_tick(operator_action=(1,) * 7).motion is None
    assert (harness.controller.mode, harness.controller.stop_reason[:21]) == ("fault", "The fault is cleared.")


@pytest.mark.parametrize("fenced", [False, True])
def test_automatic_motion_requires_a_fenced_workcell(fenced):
    for command in (ResetCommand(automatic=True), replace(make_start_command(), automatic=True)):
        harness = WorkcellHarness(fenced=fenced)
        assert harness.run_tick(command).rejection_reason  # always rejected before the operator's first command
        harness.run_tick(ResetCommand())
        assert (harness.run_tick(command).rejection_reason is None) == fenced


def test_forward_kinematics_match_the_vendor_drawings():
    fanuc = Kinematics(LR_MATE)
    assert fanuc.compute_tcp_frame(np.zeros(6)) == pytest.approx(xyzwpr_to_matrix((550, 0, 475, 180, -90, 0)))
    assert fanuc.compute_tcp_frame(np.array([90, 0, 0, 0, -90, 0])) == pytest.approx(
        xyzwpr_to_matrix((0, 470, 395, 180, 0, 90))
    )
    assert Kinematics(RIZON).compute_tcp_frame(np.array(RIZON.rest_pose)) == pytest.approx(
        xyzwpr_to_matrix((687, -113, 284, 180, 0, 180)), abs=0.5
    )
    quarter_turn = [0.1, 0.2, 0.3, 0.5**0.5, 0, 0, 0.5**0.5]
    assert rdk_pose_to_matrix(quarter_turn) == pytest.approx(xyzwpr_to_matrix((100, 200, 300, 0, 0, 90)))


@given(st.lists(st.one_of(st.floats(-180, 180), st.sampled_from([-90, 90, 180])), min_size=6, max_size=6))
def test_frame_round_trips_through_xyzwpr_and_rdk_pose(xyzwpr):
    frame = xyzwpr_to_matrix(xyzwpr)
    assert xyzwpr_to_matrix(matrix_to_xyzwpr(frame)) == pytest.approx(frame, abs=1e-6)
    assert rdk_pose_to_matrix(matrix_to_rdk_pose(frame)) == pytest.approx(frame)
