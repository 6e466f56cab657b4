"""The episode loop of a real-time robot: home the arm, wait for the start key, run an episode and collect its label."""

import random
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from etude.services.event_loop import EventLoop
from etude.session.interfaces import EpisodeListener, KeyHandler, ManualReset, OutcomeDetector, ResetStrategy
from etude.session.prompts import format_episode_prompt, format_teleoperation_prompt
from etude.session.runner_state import EPISODE_PHASES, Phase
from etude.session.state_machine import RunnerStateMachine
from etude.training.names import SeriesName
from etude_core.config.rig_config import RigConfig
from etude_core.errors import QuitRequested
from etude_core.schema.episode_records import (
    EpisodePurpose,
    EpisodeSummary,
    ModeCommand,
    ResetCommand,
    SceneSeed,
    StartCommand,
)
from etude_core.schema.instruction import Instruction
from etude_core.transport.messages import Acknowledgment, ErrorReply, Message, WarmUpInstruction
from etude_core.transport.sockets import expect_reply

SEED_BITS = 62


def format_demonstration_series(instruction: Instruction) -> str:
    """Return the name of the series that holds the demonstrations of `instruction`."""
    return str(SeriesName("demonstrations", instruction.task_digest))


class EpisodeRunner:
    """Runs episodes, and appends their summaries to `episodes`.

    The caller subscribes `state_machine.handle_key` and `handle_tick` to the event loop. Every motion follows the start
    key, or else is marked `automatic`, which the robot rejects at startup and after a hold or a fault.
    """

    def __init__(
        self,
        event_loop: EventLoop,
        rig: RigConfig,
        episodes: list[EpisodeSummary],
        reset_strategy: ResetStrategy | None = None,
        outcome_detector: OutcomeDetector | None = None,
        listeners: Sequence[EpisodeListener] = (),
        key_handlers: Mapping[str, KeyHandler] | None = None,
    ) -> None:
        self._event_loop = event_loop
        self._clients = event_loop.clients
        self._ui_state = event_loop.ui_state
        self._rig = rig
        self._episodes = episodes
        self._reset_strategy = reset_strategy or ManualReset()
        self._outcome_detector = outcome_detector
        self._listeners = listeners
        self._key_handlers = key_handlers or {}
        self.state_machine = RunnerStateMachine(event_loop, rig, episodes, listeners, self._key_handlers)
        self._is_at_home = False
        self._is_instruction_warmed_up = False
        self._is_label_requested = False  # whether the operator has been alerted that the detector is unsure

    def make_start_request(self, instruction: Instruction, purpose: EpisodePurpose, series: str) -> StartCommand:
        """Return a `StartCommand` with the rig's time limit and a random exploration seed."""
        return StartCommand(
            instruction=instruction,
            purpose=purpose,
            series=series,
            max_steps=round(self._rig.time_limit_s * self._rig.rate_hz),
            seed=random.getrandbits(SEED_BITS),
        )

    def run_episodes(self, requests: Iterable[StartCommand]) -> None:
        """Run one episode for each of `requests`, which is advanced only after the previous episode is stored."""
        if not self._rig.is_simulated and not self._read_home_pose():
            self.run_teleoperation(until_home_set=True)
        self._is_at_home = False
        for request in requests:
            self._enable_episode_keys(request.purpose)
            automatic = self._try_automatic_reset()
            while not self._try_episode(replace(request, automatic=automatic)):
                automatic = False
            if self.state_machine.state.auto_motion_allowed and self._event_loop.robot_spec.allows_auto_start:
                self._move_home(automatic=True)

    def run_teleoperation(self, until_home_set: bool = False) -> None:
        """Teleoperate without recording, until the quit key or, if `until_home_set`, until a home pose is stored."""
        self._event_loop.set_key_hints(go="start", home="make this pose home", hold="hold", quit="quit")
        while not (until_home_set and self._read_home_pose()):
            self._resume_at_start_key("let the arm follow you")
            self._ui_state.prompt = format_teleoperation_prompt(self._rig, self._event_loop.keyboard.bindings["home"])
            self._run_motion(Phase.TELEOPERATING, ModeCommand("teleoperate"))

    def handle_tick(self) -> None:
        """During an episode, update the prompt and apply the detector's label."""
        if self.state_machine.state.phase not in EPISODE_PHASES:
            self._is_label_requested = False
            return
        self._update_episode_prompt()
        if self._outcome_detector and (outcome := self._outcome_detector.detect_outcome()):
            self.state_machine.apply_detected_label(outcome)

    def _enable_episode_keys(self, purpose: EpisodePurpose) -> None:
        hints = {"go": "start"} | {action: action for action in ("success", "failure", "discard", "undo", "hold")}
        if purpose != "demonstration":
            hints["takeover"] = "take over"
        hints |= {action: handler.hint for action, handler in self._key_handlers.items()}
        self._event_loop.set_key_hints(**hints, quit="quit")

    def _try_automatic_reset(self) -> bool:
        """Let the reset strategy restore the scene, and return whether the next episode may start without a key."""
        may_move = self._is_at_home and self.state_machine.state.auto_motion_allowed
        if not may_move or self._clients.is_resyncing("policy"):
            return False
        is_scene_reset = self._reset_strategy.reset_scene(self._episodes[-1], self._run_reset_episode)
        state = self.state_machine.state  # keys may have changed it during the reset
        return is_scene_reset and state.auto_motion_allowed and not state.is_label_undone

    def _try_episode(self, request: StartCommand) -> bool:
        """Home the arm and run one episode. Return False if no episode was stored."""
        while not self._is_at_home:
            self._resume_at_start_key("bring the arm home")
            self._move_home(automatic=False)
        self._wait_for_instruction_images()
        if not request.automatic:
            was_robot_restarted = self.state_machine.wait_for_motion_permission("start, once the scene is reset")
            if was_robot_restarted:
                self._is_at_home = False
                return False
            self._reset_strategy.on_reset_confirmed()
        return self._run_episode(self._apply_current_instruction(request))

    def _run_episode(self, request: StartCommand) -> bool:
        for listener in self._listeners:
            listener.on_episode_start()
        self.state_machine.clear_undone_label()
        self._is_at_home = False
        self._ui_state.progress_history = []
        replies: list[Message] = []
        self._clients.send_request("robot", request, replies.append)
        try:
            with self.state_machine.enter_phase(Phase.RUNNING):
                self._clients.wait_until(lambda: replies)
        except QuitRequested:
            self._clients.send_message("robot", ModeCommand("stop"))
            self._ui_state.prompt = ""
            with self.state_machine.enter_phase(Phase.STOPPING):
                self._clients.wait_until(lambda: replies)
            self._finish_episode(replies[0])
            raise
        return self._finish_episode(replies[0])

    def _finish_episode(self, reply: Message) -> bool:
        self._ui_state.prompt = ""
        if isinstance(reply, ErrorReply):
            self._ui_state.show_error_reply(reply)
            self.state_machine.discard_deferred_presses()
            return False
        self._episodes.append(expect_reply(reply, EpisodeSummary))
        self.state_machine.replay_deferred_presses()
        return True

    def _run_reset_episode(self, request: StartCommand) -> bool:
        """Let the policy server drive until the time limit, and home the arm. Return False after any interruption."""
        self._ui_state.prompt = "The arm is resetting the scene"
        self._is_at_home = False
        replies: list[Message] = []
        self._clients.send_request("robot", request, replies.append)
        with self.state_machine.enter_phase(Phase.RESETTING_SCENE):
            try:
                stopped_modes = ("awaiting_label", "holding", "fault")
                self._clients.wait_until(lambda: replies or self._ui_state.robot_mode in stopped_modes)
            finally:
                if not replies:
                    self._clients.send_message("robot", ModeCommand("stop"))
            self._clients.wait_until(lambda: replies)
        is_complete = isinstance(replies[0], EpisodeSummary) and replies[0].termination_reason == "time_limit"
        if is_complete and self.state_machine.state.auto_motion_allowed:
            self._move_home(automatic=True)
        if not self._is_at_home:
            self._ui_state.alert_operator("The reset was stopped")
        return self._is_at_home

    def _resume_at_start_key(self, purpose: str) -> None:
        self.state_machine.wait_for_motion_permission(purpose)
        self._clients.wait_for_reply("robot", ModeCommand("resume"))

    def _move_home(self, automatic: bool) -> None:
        self._ui_state.prompt = "Going home"
        if self._rig.is_simulated:
            scene_seed = SceneSeed(self._rig.task.lower(), random.getrandbits(SEED_BITS))
            command = ResetCommand(scene_seed=scene_seed, automatic=automatic)
        else:
            command = ResetCommand(pose=self._read_home_pose(), automatic=automatic)
        self._is_at_home = self._run_motion(Phase.HOMING, command)

    def _run_motion(self, phase: Phase, command: ResetCommand | ModeCommand) -> bool:
        """Send `command`, wait in `phase` until the motion ends, and return whether it completed."""
        with self.state_machine.enter_phase(phase):
            reply = self._clients.wait_for_reply("robot", command)
        self._ui_state.show_error_reply(reply)
        return isinstance(reply, Acknowledgment)

    def _read_home_pose(self) -> tuple[float, ...] | None:
        axis_names = self._event_loop.robot_spec.action_space.names
        return self._event_loop.workspace.calibration_store.read_pose("home", axis_names)

    def _wait_for_instruction_images(self) -> None:
        """Wait until the web page has filled the instruction's placeholders, and warm up the policy server once."""

        def update_prompt_and_check_images() -> bool:
            instruction = self._ui_state.instruction
            is_complete = not instruction or all(image.jpeg for image in instruction.images)
            self._ui_state.prompt = "" if is_complete else "Give the instruction's pictures on the page"
            return is_complete

        self._clients.wait_until(update_prompt_and_check_images)
        instruction = self._ui_state.instruction
        needs_warm_up = "policy" in self._ui_state.devices and not self._is_instruction_warmed_up
        if instruction and instruction.images and needs_warm_up:
            reply = self._clients.wait_for_reply("policy", WarmUpInstruction(instruction))
            self._is_instruction_warmed_up = isinstance(reply, Acknowledgment)

    def _apply_current_instruction(self, request: StartCommand) -> StartCommand:
        """Return `request` with the web page's instruction. Only `record` lets the page change the task."""
        instruction = self._ui_state.instruction or request.instruction
        is_same_task = instruction.task_digest == request.instruction.task_digest
        series = request.series if is_same_task else format_demonstration_series(instruction)
        return replace(request, instruction=instruction, series=series)

    def _update_episode_prompt(self) -> None:
        progress = self._ui_state.latest_progress
        status = self._ui_state.robot_status
        mode = self._ui_state.robot_mode
        is_unsure = bool(progress and status and progress.prediction == "unsure" and progress.step == status.step)
        needs_label = is_unsure and mode == "awaiting_label"
        if needs_label and not self._is_label_requested:
            self._ui_state.alert_operator("The detector asks for your label")
        self._is_label_requested = needs_label
        start_key = self._event_loop.keyboard.bindings["go"]
        self._ui_state.prompt = format_episode_prompt(self._rig, mode, start_key, is_detector_unsure=is_unsure)
