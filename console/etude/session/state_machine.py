"""Holds the runner's state, feeds it the operator's keys, and applies the effects that `dispatch_key` returns."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import assert_never

from etude.services.event_loop import EventLoop
from etude.session.interfaces import DetectedOutcome, EpisodeListener, KeyHandler
from etude.session.key_dispatch import (
    Effect,
    Quit,
    RelabelLastEpisode,
    RunLearnerAction,
    SaveHomePose,
    SendCommand,
    ShowMessage,
    dispatch_key,
)
from etude.session.prompts import format_start_prompt
from etude.session.runner_state import Phase, RunnerInputs, RunnerState
from etude.ui.keyboard import KeyPress
from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError, QuitRequested
from etude_core.schema.episode_records import EpisodeSummary, LabelCommand, ModeCommand, Outcome
from etude_core.storage.calibration_store import JointPose
from etude_core.transport.messages import ErrorReply, Hello, Jog, Message

logger = logging.getLogger(__name__)


class RunnerStateMachine:
    """The only writer of `state`. The label keys apply to `episodes`, which is updated in place."""

    def __init__(
        self,
        event_loop: EventLoop,
        rig: RigConfig,
        episodes: list[EpisodeSummary],
        listeners: Sequence[EpisodeListener],
        key_handlers: Mapping[str, KeyHandler],
    ) -> None:
        self.state = RunnerState()
        self._event_loop = event_loop
        self._clients = event_loop.clients
        self._ui_state = event_loop.ui_state
        self._rig = rig
        self._episodes = episodes
        self._listeners = listeners
        self._key_handlers = key_handlers

    @contextlib.contextmanager
    def enter_phase(self, phase: Phase) -> Iterator[None]:
        """Be in `phase` during the block, unless a key changes it, and in the previous phase afterwards."""
        previous_phase = self.state.phase
        self.state = replace(self.state, phase=phase)
        try:
            yield
        finally:
            self.state = replace(self.state, phase=previous_phase)

    def wait_for_start_key(self, purpose: str) -> None:
        """Prompt for the start key until it is pressed. `purpose` completes "Press Enter to"."""
        start_key = self._event_loop.keyboard.bindings["go"]
        awaiting_phase = Phase.AWAITING_PARK if self.state.phase is Phase.PARKING else Phase.AWAITING_START

        def update_prompt_and_check_key() -> bool:
            status = self._ui_state.robot_status
            self._ui_state.prompt = format_start_prompt(
                start_key,
                purpose,
                has_robot_exited=self._clients.has_robot_exited,
                is_fault_clearable=bool(status and status.clearable),
            )
            return self.state.phase is not awaiting_phase

        try:
            with self.enter_phase(awaiting_phase):
                self._clients.wait_until(update_prompt_and_check_key)
        finally:
            self._ui_state.prompt = ""
        self.state = replace(self.state, auto_motion_allowed=True)

    def wait_for_motion_permission(self, purpose: str) -> bool:
        """Wait for a start key that reaches a live robot process, and return whether that process was restarted.

        A press while the process is dead only restarts it, so motion needs another press.
        """
        was_restarted = False
        self.wait_for_start_key(purpose)
        while self._clients.has_robot_exited:
            was_restarted = True
            self._clients.restart_robot()
            self._ui_state.prompt = "Restarting the robot"
            self._ui_state.show_error_reply(self._clients.wait_for_reply("robot", Hello()))
            self.wait_for_start_key(purpose)
        return was_restarted

    def clear_undone_label(self) -> None:
        """Make the label keys stop applying to an episode whose label was undone."""
        self.state = replace(self.state, is_label_undone=False)

    def apply_detected_label(self, outcome: DetectedOutcome) -> None:
        """End the running episode with the detector's `outcome`, unless it already has a label."""

        def handle_reply(reply: Message) -> None:
            if not isinstance(reply, ErrorReply):
                self._ui_state.show_message(f"The detector labelled it {outcome}")
            elif self.state.phase is Phase.FINALIZING:  # the operator has just taken over, or held the arm
                self.state = replace(self.state, phase=Phase.RUNNING)
                self.replay_deferred_presses()

        if self.state.phase is Phase.RUNNING:
            self.state = replace(self.state, phase=Phase.FINALIZING)
            self._clients.send_request("robot", LabelCommand(outcome, is_auto_labeled=True), handle_reply)

    def discard_deferred_presses(self) -> None:
        """Drop the label keys that were pressed while an episode was being stored."""
        self.state = replace(self.state, deferred_presses=())

    def replay_deferred_presses(self) -> None:
        """Handle the label keys that were pressed while an episode was being stored."""
        presses = self.state.deferred_presses
        self.discard_deferred_presses()
        for press in presses:
            self.handle_key(press)

    def relabel_episode(self, episode_name: str, outcome: Outcome) -> None:
        """Store `outcome` as the episode's label and notify the listeners, or show why that failed."""
        try:
            summary = self._event_loop.workspace.episodes.relabel_episode(episode_name, outcome)
        except (EtudeError, OSError) as error:
            self._ui_state.show_message(f"The label was not changed: {error}")
            return
        label_text = outcome if outcome == "unlabelled" else f"labelled {outcome}"
        self._ui_state.show_message(f"Episode {episode_name} is now {label_text}")
        self._episodes[:] = [summary if episode.episode == episode_name else episode for episode in self._episodes]
        for listener in self._listeners:
            listener.on_relabel(summary)

    def handle_key(self, press: KeyPress) -> None:
        """Dispatch `press` and apply its effect. Raises `QuitRequested` for the quit key."""
        self.state, effect = dispatch_key(replace(self.state, inputs=self._sample_inputs()), press)
        try:
            if effect:
                self._apply_effect(effect)
        except OSError as error:  # such as a full disk, which must not end the session with the arm raised
            logger.warning("Key action %s failed: %s", press.action, error)
            self._ui_state.show_message(f"That could not be stored: {error}")

    def _sample_inputs(self) -> RunnerInputs:
        status = self._ui_state.robot_status
        return RunnerInputs(
            enabled_keys={action: key for action, (key, _) in self._ui_state.key_hints.items()},
            robot_mode=self._ui_state.robot_mode,
            is_fault_clearable=bool(status and status.clearable),
            is_policy_resyncing=self._clients.is_resyncing("policy"),
            has_episodes=bool(self._episodes),
            is_last_episode_auto_labeled=bool(self._episodes and self._episodes[-1].is_auto_labeled),
            supports_keyboard_jog=self._rig.supports_keyboard_jog,
            is_simulated=self._rig.is_simulated,
        )

    def _apply_effect(self, effect: Effect) -> None:
        match effect:
            case Quit():
                self._ui_state.show_message("Quitting")
                raise QuitRequested
            case SendCommand(command, message):
                self._clients.send_request("robot", command, self._ui_state.show_error_reply)
                self._ui_state.show_message(message)
            case Jog():
                self._clients.send_message("robot", effect)
            case ShowMessage(message):
                self._ui_state.show_message(message)
            case RelabelLastEpisode(outcome):
                self.relabel_episode(self._episodes[-1].episode, outcome)
            case SaveHomePose():
                self._save_home_pose()
            case RunLearnerAction(action):
                self._key_handlers[action].callback()
            case _:
                assert_never(effect)

    def _save_home_pose(self) -> None:
        if status := self._ui_state.robot_status:
            joints = dict(zip(self._event_loop.robot_spec.state_names, status.state, strict=True))
            self._event_loop.workspace.calibration_store.write("home", JointPose(joints))
            self._apply_effect(SendCommand(ModeCommand("stop"), "This pose is now home"))
