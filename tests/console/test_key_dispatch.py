"""Unit and property tests of the pure key dispatcher."""

from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.session.key_dispatch import (
    JOG_COMMANDS,
    LABELS_BY_ACTION,
    Quit,
    RelabelLastEpisode,
    RunLearnerAction,
    SaveHomePose,
    SendCommand,
    ShowMessage,
    dispatch_key,
)
from etude.session.runner_state import AWAITING_KEY_PHASES, EPISODE_PHASES, Phase, RunnerInputs, RunnerState
from etude.ui.keyboard import DEFAULT_KEY_BINDINGS, KeyPress, KeySource
from etude_core.schema.episode_records import ControlMode, LabelCommand, ModeCommand
from etude_core.transport.messages import Jog

ACTIONS = [*DEFAULT_KEY_BINDINGS, "key up", "key z"]
SOURCES = get_args(KeySource)

input_strategy = st.builds(
    RunnerInputs,
    enabled_keys=st.sets(st.sampled_from(list(DEFAULT_KEY_BINDINGS)), max_size=3).map(
        lambda disabled: {action: key for action, key in DEFAULT_KEY_BINDINGS.items() if action not in disabled}
    ),
    robot_mode=st.sampled_from(get_args(ControlMode)),
    is_fault_clearable=st.booleans(),
    is_policy_resyncing=st.booleans(),
    has_episodes=st.booleans(),
    is_last_episode_auto_labeled=st.booleans(),
    supports_keyboard_jog=st.booleans(),
    is_simulated=st.booleans(),
)
state_strategy = st.builds(
    RunnerState,
    phase=st.sampled_from(Phase),
    auto_motion_allowed=st.booleans(),
    is_label_undone=st.booleans(),
    inputs=input_strategy,
)


def make_state(phase, is_label_undone=False, **inputs):
    return RunnerState(phase, is_label_undone=is_label_undone, inputs=RunnerInputs(DEFAULT_KEY_BINDINGS, **inputs))


def press_key(state, action, source="terminal"):
    return dispatch_key(state, KeyPress(action, source))


def get_mode_action(effect):
    return (
        effect.command.action if isinstance(effect, SendCommand) and isinstance(effect.command, ModeCommand) else None
    )


@pytest.mark.parametrize(
    ("state", "action", "expected_phase", "expected_effect"),
    [
        (make_state(Phase.AWAITING_START), "go", Phase.IDLE, ShowMessage("Going")),
        (make_state(Phase.AWAITING_PARK, is_policy_resyncing=True), "go", Phase.PARKING, ShowMessage("Going")),
        (
            make_state(Phase.RUNNING),
            "discard",
            Phase.FINALIZING,
            SendCommand(LabelCommand("discarded"), "Labelled discarded"),
        ),
    ],
)
def test_key_changes_phase(state, action, expected_phase, expected_effect):
    assert press_key(state, action) == (replace(state, phase=expected_phase), expected_effect)


@pytest.mark.parametrize(
    ("state", "action", "expected_effect"),
    [
        (
            make_state(Phase.AWAITING_START, is_policy_resyncing=True),
            "go",
            ShowMessage("The policy server is not back yet"),
        ),
        (
            make_state(Phase.AWAITING_START, is_fault_clearable=True),
            "go",
            SendCommand(ModeCommand("clear"), "Clearing the fault"),
        ),
        (make_state(Phase.RUNNING, robot_mode="holding"), "go", SendCommand(ModeCommand("resume"), "Going on")),
        (make_state(Phase.RESETTING_SCENE, robot_mode="holding"), "go", ShowMessage("Enter does nothing now")),
        (
            make_state(Phase.RUNNING, robot_mode="running"),
            "takeover",
            SendCommand(ModeCommand("take_over"), "Taking over"),
        ),
        (
            make_state(Phase.RUNNING, robot_mode="operator"),
            "takeover",
            SendCommand(ModeCommand("hand_back"), "Handing back"),
        ),
        (make_state(Phase.TELEOPERATING, robot_mode="operator"), "home", SaveHomePose()),
        (
            make_state(Phase.TELEOPERATING, robot_mode="operator", is_simulated=True),
            "home",
            ShowMessage("H does nothing now"),
        ),
        (make_state(Phase.HOMING, has_episodes=True), "success", ShowMessage("S does nothing now")),
        (
            make_state(Phase.HOMING, has_episodes=True, is_last_episode_auto_labeled=True),
            "failure",
            RelabelLastEpisode("failure"),
        ),
        (make_state(Phase.AWAITING_START), "undo", ShowMessage("U does nothing now")),
        (make_state(Phase.RUNNING, has_episodes=True), "undo", RelabelLastEpisode("unlabelled")),
        (make_state(Phase.RUNNING), "back", RunLearnerAction("back")),
        (make_state(Phase.RUNNING, supports_keyboard_jog=True), "key up", Jog("y", 1)),
        (make_state(Phase.RUNNING), "key up", None),
    ],
)
def test_key_has_effect_without_changing_state(state, action, expected_effect):
    assert press_key(state, action) == (state, expected_effect)


def test_undo_between_episodes_allows_one_relabel():
    state, effect = press_key(make_state(Phase.AWAITING_START, has_episodes=True), "undo")
    assert effect == RelabelLastEpisode("unlabelled")
    state, effect = press_key(state, "failure")
    assert effect == RelabelLastEpisode("failure")
    assert press_key(state, "success")[1] == ShowMessage("S does nothing now")


@pytest.mark.parametrize("phase", [Phase.FINALIZING, Phase.STOPPING])
def test_label_keys_are_deferred_in_order_until_the_summary_arrives(phase):
    state = make_state(phase, has_episodes=True)
    for action in ("undo", "failure"):
        state, effect = press_key(state, action)
        assert effect is None
    assert [press.action for press in state.deferred_presses] == ["undo", "failure"]


@given(state_strategy)
def test_hold_and_quit_work_in_every_state_from_every_source(state):
    state = replace(state, inputs=replace(state.inputs, enabled_keys=DEFAULT_KEY_BINDINGS))
    for source in SOURCES:
        assert get_mode_action(press_key(state, "hold", source)[1]) == "hold"
        assert press_key(state, "quit", source)[1] == Quit()


@given(state_strategy)
def test_only_a_local_start_key_ends_a_wait_or_resumes_motion(state):
    for action in ACTIONS:
        for source in SOURCES:
            next_state, effect = press_key(state, action, source)
            ends_wait = state.phase in AWAITING_KEY_PHASES and next_state.phase is not state.phase
            resumes = get_mode_action(effect) == "resume"
            if ends_wait or resumes:
                assert action == "go"
                assert source != "global"
                assert not state.inputs.is_fault_clearable
            assert not resumes or state.phase in EPISODE_PHASES
            assert state.auto_motion_allowed or not next_state.auto_motion_allowed


@given(state_strategy)
def test_global_hotkey_never_starts_motion_and_disables_automatic_motion(state):
    for action in state.inputs.enabled_keys:
        next_state, effect = press_key(state, action, "global")
        assert get_mode_action(effect) in (None, "hold")
        if action in ("go", "takeover"):
            assert next_state == state
        else:
            assert not next_state.auto_motion_allowed


@given(state_strategy)
def test_disabled_key_does_nothing(state):
    for action in set(ACTIONS) - set(state.inputs.enabled_keys) - set(JOG_COMMANDS):
        for source in SOURCES:
            assert press_key(state, action, source) == (state, None)


@given(input_strategy, st.lists(st.builds(KeyPress, st.sampled_from(ACTIONS), st.sampled_from(SOURCES)), max_size=30))
def test_running_episode_gets_only_the_first_label(inputs, presses):
    state = RunnerState(Phase.RUNNING, inputs=inputs)
    sent_labels = []
    for press in presses:
        state, effect = dispatch_key(state, press)
        if isinstance(effect, SendCommand) and isinstance(effect.command, LabelCommand):
            sent_labels.append(effect.command)
    actions = [press.action for press in presses if press.action in inputs.enabled_keys]
    assert sent_labels == [LABELS_BY_ACTION[action] for action in actions if action in LABELS_BY_ACTION][:1]
