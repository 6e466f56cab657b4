import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from etude_core.schema.episode_records import ControllerInputs, LabelCommand, ModeCommand, ResetCommand, ScheduledChunk
from etude_robot.control.controller import REDUCED_SPEED_SCALE, Controller
from tests.support.factories import BIMANUAL, make_start_command

MAX_STEP = BIMANUAL.action_space.max_step[0]
LEAD_TICKS = BIMANUAL.lead_ticks


def make_pose(value):
    return (value,) * 12


class ControllerHarness:
    """A controller and an arm that follows it perfectly."""

    def __init__(self, position=0.0, spec=BIMANUAL):
        self.controller = Controller(spec)
        self.time = 0.0
        self.state = make_pose(position)

    def run_tick(self, command=None, **inputs):
        self.time += 1 / 30
        fields = {"time": self.time, "state": self.state, "state_time": self.time, "command": command} | inputs
        outputs = self.controller.run_tick(ControllerInputs(**fields))
        if outputs.motion:
            self.state = outputs.motion.sent_action
        return outputs

    def make_chunks(self, first_step, values, generation=None):
        return (ScheduledChunk(generation or self.controller.generation, first_step, tuple(map(make_pose, values)), 0),)

    def start_episode(self, **options):
        self.run_tick(make_start_command(**options))
        return self


any_floats = st.one_of(st.floats(-3, 3), st.floats(-3, 3), st.floats())
actions = st.one_of(any_floats.map(make_pose), st.lists(any_floats, max_size=13).map(tuple))
commands = st.sampled_from(
    [
        ResetCommand(pose=make_pose(0.1)),
        make_start_command(),
        make_start_command("demonstration"),
        make_start_command(max_steps=3),
        LabelCommand("success"),
        LabelCommand("discarded"),
    ]
    + [ModeCommand(action) for action in ("hold", "resume", "take_over", "hand_back", "teleoperate", "stop")]
)
ticks = st.tuples(
    st.one_of(st.none(), commands), st.one_of(st.none(), actions), st.lists(actions, max_size=3), st.integers(0, 12)
)


@settings(max_examples=200)
@given(st.floats(-1.5, 1.5), st.lists(ticks, min_size=5, max_size=40))
@example(0.99, [(None, None, [make_pose(5.0)] * 3, 1)] * 5)
def test_no_input_moves_the_arm_too_far_or_too_fast(position, tick_inputs):
    harness = ControllerHarness(position).start_episode()
    for command, operator, planned_actions, first_step in tick_inputs:
        before = np.array(harness.state)
        chunk = ScheduledChunk(harness.controller.generation, first_step, tuple(planned_actions), 0)
        harness.run_tick(command, operator_action=operator, scheduled_chunks=(chunk,))
        assert (np.abs(harness.state - before) <= MAX_STEP + 1e-12).all()
        assert (np.abs(harness.state) <= np.maximum(np.abs(before), 1)).all()


def test_actions_run_at_their_step_and_late_ones_are_dropped():
    harness = ControllerHarness().start_episode()
    harness.run_tick()
    first = harness.run_tick(scheduled_chunks=harness.make_chunks(0, [0.5, 0.5, 0.01, 0.02]))
    assert (first.step, first.motion.sent_action) == (2, make_pose(0.01))
    assert [harness.run_tick().motion.source for _ in range(2)] == ["policy", "rest"]
    assert harness.state == make_pose(0.02)


def test_the_observation_has_the_pose_at_which_its_chunk_starts():
    harness = ControllerHarness().start_episode()
    harness.run_tick(
        scheduled_chunks=harness.make_chunks(LEAD_TICKS, [0.9] * BIMANUAL.chunk_ticks)
    )  # too far, so the safety filter limits it
    ticks = [harness.run_tick() for _ in range(20)]
    request = next(tick.observation_request for tick in ticks if tick.observation_request)
    assert request.first_step == BIMANUAL.chunk_ticks + LEAD_TICKS
    assert request.pose == next(tick.motion.sent_action for tick in ticks if tick.step == request.first_step - 1)
    assert request.pose[0] == pytest.approx(MAX_STEP * BIMANUAL.chunk_ticks)


@pytest.mark.parametrize("interruption", [("hold", "resume"), ("take_over", "hand_back")])
def test_nothing_planned_before_an_interruption_runs_after_it(interruption):
    harness = ControllerHarness().start_episode()
    stale_chunks = harness.make_chunks(0, [0.5] * 20)
    harness.run_tick(scheduled_chunks=stale_chunks)
    for action in interruption:
        harness.run_tick(ModeCommand(action), operator_action=harness.state)
    assert {harness.run_tick(scheduled_chunks=stale_chunks).motion.source for _ in range(5)} == {"rest"}


def test_motion_restarts_from_the_measured_pose():
    harness = ControllerHarness().start_episode()
    assert harness.run_tick(ModeCommand("hold")).motion is None
    harness.state = make_pose(-0.4)
    assert harness.run_tick(ModeCommand("resume")).motion.sent_action == make_pose(-0.4)


def test_a_gripper_keeps_its_target_across_a_hold():
    harness = ControllerHarness()
    harness.controller = Controller(replace(BIMANUAL, action_space=replace(BIMANUAL.action_space, gripper_axes=(11,))))
    harness.start_episode().run_tick(ModeCommand("hold"))
    harness.state = make_pose(0.3)
    assert harness.run_tick(ModeCommand("resume")).motion.sent_action == (*make_pose(0.3)[:11], 0)


def test_the_arm_holds_after_the_action_timeout_and_stays_held():
    harness = ControllerHarness().start_episode()
    for _ in range(30):
        harness.run_tick()
    assert harness.controller.mode == "holding"
    assert harness.run_tick(scheduled_chunks=harness.make_chunks(0, [0.5] * 50)).motion is None


def test_the_arm_holds_after_the_loop_stalls():
    harness = ControllerHarness().start_episode()
    harness.run_tick(scheduled_chunks=harness.make_chunks(0, [0.5] * 20))
    harness.time += 1
    assert harness.run_tick().motion is None
    assert harness.controller.mode == "holding"


@pytest.mark.parametrize(
    "faulty_inputs", [{"fault": "overload"}, {"state": make_pose(math.nan)}, {"state": ()}, {"state_time": -1.0}]
)
def test_a_fault_stops_the_arm_until_it_is_cleared(faulty_inputs):
    harness = ControllerHarness().start_episode()
    assert harness.run_tick(**faulty_inputs).motion is None
    assert harness.run_tick().motion is None
    assert harness.run_tick(ModeCommand("resume"), **faulty_inputs).rejection_reason
    assert harness.run_tick(ModeCommand("resume")).motion is None
    assert harness.run_tick(LabelCommand("failure")).termination == ("failure", "fault")
    assert harness.controller.mode == "idle"


def test_at_the_time_limit_the_controller_observes_and_waits_for_a_label():
    harness = ControllerHarness().start_episode(max_steps=2)
    harness.run_tick()
    last = harness.run_tick()
    assert (last.step, last.motion, last.termination, last.observation_request.first_step) == (2, None, None, None)
    assert harness.run_tick(LabelCommand("success")).termination == ("success", "time_limit")


@pytest.mark.parametrize(
    ("inputs", "expected_termination"),
    [
        ({"succeeded": True}, ("success", "success")),
        ({"succeeded": False}, ("failure", "time_limit")),
        ({"succeeded": False, "scene_ending": "terminated"}, ("failure", "terminated")),
        ({"succeeded": True, "scene_ending": "terminated"}, ("success", "success")),
        ({"command": LabelCommand("discarded")}, ("discarded", "label")),
        ({"command": ModeCommand("stop")}, ("unlabelled", "quit")),
    ],
)
def test_termination_outcomes_and_reasons(inputs, expected_termination):
    outputs = ControllerHarness().start_episode(max_steps=1).run_tick(**inputs)
    assert (outputs.termination, outputs.motion) == (expected_termination, None)
    assert outputs.observation_request


def test_a_reset_moves_at_reduced_speed():
    harness = ControllerHarness()
    outputs = [harness.run_tick(ResetCommand(pose=make_pose(0.03))), *(harness.run_tick() for _ in range(9))]
    assert [tick.motion.sent_action[0] for tick in outputs[:5]] == pytest.approx([0.006, 0.012, 0.018, 0.024, 0.03])
    assert (harness.controller.mode, harness.controller.stop_reason, outputs[-1].motion, harness.state) == (
        "idle",
        "",
        None,
        make_pose(0.03),
    )


@pytest.mark.parametrize("stop", [{"command": ModeCommand("hold")}, {"fault": "overload"}, {"console_alive": False}])
def test_after_a_hold_or_a_fault_only_an_operator_command_moves_the_arm(stop):
    harness = ControllerHarness().start_episode()
    assert harness.run_tick(**stop).motion is None
    harness.run_tick(LabelCommand("failure"))
    harness.run_tick(ModeCommand("resume"))
    assert harness.run_tick(ResetCommand(pose=make_pose(0.5), automatic=True)).rejection_reason
    assert harness.run_tick(ResetCommand(pose=make_pose(0.5))).motion


def test_a_joint_approaches_a_distant_leader_slowly_and_then_follows_at_full_speed():
    harness = ControllerHarness().start_episode()
    outputs = [
        harness.run_tick(ModeCommand("take_over"), operator_action=make_pose(0.3)),
        *(harness.run_tick(operator_action=make_pose(0.3)) for _ in range(55)),
    ]
    speeds = np.diff([0, *(tick.motion.sent_action[0] for tick in outputs)])
    assert speeds[:45] == pytest.approx(REDUCED_SPEED_SCALE * MAX_STEP)
    assert harness.run_tick(operator_action=make_pose(0.9)).motion.sent_action[0] == pytest.approx(0.3 + MAX_STEP)


def test_with_no_latency_the_controller_observes_on_one_tick_and_moves_on_the_next():
    harness = ControllerHarness(spec=replace(BIMANUAL, chunk_ticks=2, lead_ticks=0))
    outputs = harness.run_tick(make_start_command())
    for step in (0, 2):
        assert (outputs.motion, outputs.observation_request.first_step) == (None, step)
        # The third action is superseded by the next chunk.
        first = harness.run_tick(scheduled_chunks=harness.make_chunks(step, [0.01, 0.02, 0.03]))
        assert (first.step, first.motion.sent_action, first.observation_request) == (step, make_pose(0.01), None)
        assert harness.run_tick().motion.sent_action == make_pose(0.02)
        outputs = harness.run_tick()


def test_with_no_latency_a_demonstration_moves_on_every_tick():
    harness = ControllerHarness(spec=replace(BIMANUAL, lead_ticks=0))
    outputs = harness.run_tick(make_start_command("demonstration"), operator_action=make_pose(0.001))
    assert outputs.observation_request
    assert outputs.motion.source == "operator"


def test_a_rejection_names_the_command_and_the_mode():
    outputs = ControllerHarness().start_episode().run_tick(ModeCommand("hand_back"))
    assert outputs.rejection_reason == "The command 'hand_back' is not allowed in the mode 'running'."
