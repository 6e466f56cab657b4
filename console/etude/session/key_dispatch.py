"""Maps a key press to the runner's next state and one effect. Nothing here does I/O or reads a clock."""

from dataclasses import dataclass, replace

from etude.session.runner_state import (
    AWAITING_KEY_PHASES,
    AWAITING_SUMMARY_PHASES,
    EPISODE_PHASES,
    PARKING_PHASES,
    Phase,
    RunnerState,
)
from etude.ui.keyboard import MOTION_ACTIONS, KeyPress
from etude_core.schema.episode_records import LabelCommand, ModeCommand, Outcome
from etude_core.transport.messages import Jog

LABELS_BY_ACTION = {
    "success": LabelCommand("success"),
    "failure": LabelCommand("failure"),
    "discard": LabelCommand("discarded"),
}
LEARNER_ACTIONS = ("freeze", "back")
JOG_COMMANDS = {
    "key up": Jog("y", 1),
    "key down": Jog("y", -1),
    "key right": Jog("x", 1),
    "key left": Jog("x", -1),
    "key w": Jog("z", 1),
    "key x": Jog("z", -1),
    "key 1": Jog("roll", -1),
    "key 2": Jog("roll", 1),
    "key 3": Jog("pitch", -1),
    "key 4": Jog("pitch", 1),
    "key 5": Jog("yaw", -1),
    "key 6": Jog("yaw", 1),
    "key c": Jog("grip", 1),
    "key o": Jog("grip", -1),
}


@dataclass(frozen=True)
class ShowMessage:
    """Show `message` to the operator."""

    message: str


@dataclass(frozen=True)
class SendCommand:
    """Send `command` to the robot, and show `message`."""

    command: LabelCommand | ModeCommand
    message: str


@dataclass(frozen=True)
class RelabelLastEpisode:
    """Store `outcome` as the label of the last finished episode."""

    outcome: Outcome


@dataclass(frozen=True)
class SaveHomePose:
    """Store the measured pose as the home pose, and end the teleoperation."""


@dataclass(frozen=True)
class RunLearnerAction:
    """Call the handler of `action`, which is one of `LEARNER_ACTIONS`."""

    action: str


@dataclass(frozen=True)
class Quit:
    """End the session."""


type Effect = Jog | ShowMessage | SendCommand | RelabelLastEpisode | SaveHomePose | RunLearnerAction | Quit
type Transition = tuple[RunnerState, Effect | None]


def dispatch_key(state: RunnerState, press: KeyPress) -> Transition:
    """Return the state after `press`, and the effect that the caller must apply."""
    inputs = state.inputs
    action = press.action
    if action in JOG_COMMANDS and inputs.supports_keyboard_jog:
        return state, JOG_COMMANDS[action]
    if action not in inputs.enabled_keys:
        return state, None

    # An operator who works in another window may not be watching the arm.
    if press.source == "global":
        if action in MOTION_ACTIONS:
            return state, ShowMessage("A key from another window never starts motion")
        state = replace(state, auto_motion_allowed=False)

    # The two keys that stop the arm work in every phase.
    if action == "quit":
        return state, Quit()
    if action == "hold":
        return state, SendCommand(ModeCommand("hold"), "Holding")

    if action == "go":
        return _dispatch_start_key(state)
    if action == "takeover" and inputs.robot_mode == "operator":
        return state, SendCommand(ModeCommand("hand_back"), "Handing back")
    if action == "takeover":
        return state, SendCommand(ModeCommand("take_over"), "Taking over")
    if action == "home" and inputs.robot_mode == "operator" and not inputs.is_simulated:
        return state, SaveHomePose()
    if action in LABELS_BY_ACTION or action == "undo":
        return _dispatch_label_key(state, press)
    if action in LEARNER_ACTIONS:
        return state, RunLearnerAction(action)
    return _reject_key(state, action)


def _dispatch_start_key(state: RunnerState) -> Transition:
    inputs = state.inputs
    is_parking = state.phase in PARKING_PHASES
    if inputs.is_policy_resyncing and not is_parking:
        return state, ShowMessage("The policy server is not back yet")
    if inputs.is_fault_clearable:  # on an industrial arm, the press that clears a fault moves nothing
        return state, SendCommand(ModeCommand("clear"), "Clearing the fault")
    if state.phase in AWAITING_KEY_PHASES:
        return replace(state, phase=Phase.PARKING if is_parking else Phase.IDLE), ShowMessage("Going")
    if state.phase in EPISODE_PHASES and inputs.robot_mode in ("holding", "fault"):
        return state, SendCommand(ModeCommand("resume"), "Going on")
    return _reject_key(state, "go")


def _dispatch_label_key(state: RunnerState, press: KeyPress) -> Transition:
    inputs = state.inputs
    label = LABELS_BY_ACTION.get(press.action)
    if state.phase in AWAITING_SUMMARY_PHASES:
        return replace(state, deferred_presses=(*state.deferred_presses, press)), None
    if label and state.phase is Phase.RUNNING:
        return replace(state, phase=Phase.FINALIZING), SendCommand(label, f"Labelled {label.outcome}")
    if label and (state.is_label_undone or inputs.is_last_episode_auto_labeled):
        return replace(state, is_label_undone=False), RelabelLastEpisode(label.outcome)
    if press.action == "undo" and inputs.has_episodes:
        # During an episode, the next label key is for that episode.
        return replace(state, is_label_undone=state.phase is not Phase.RUNNING), RelabelLastEpisode("unlabelled")
    return _reject_key(state, press.action)


def _reject_key(state: RunnerState, action: str) -> Transition:
    return state, ShowMessage(f"{state.inputs.enabled_keys[action].capitalize()} does nothing now")
