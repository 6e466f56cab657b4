"""Runs episodes and online training on a simulated robot. It needs no operator, but handles an operator's keys."""

from collections.abc import Callable, Iterable

from etude.services.event_loop import EventLoop
from etude.session.key_dispatch import LABELS_BY_ACTION
from etude.ui.keyboard import KeyPress
from etude_core.errors import EtudeError, QuitRequested
from etude_core.schema.episode_records import (
    EpisodeSummary,
    LabelCommand,
    ModeCommand,
    ResetCommand,
    SceneSeed,
    StartCommand,
)
from etude_core.transport.messages import Acknowledgment, Message, OpenRun, PolicyUpdate, TrainOnEpisode, UsePolicy
from etude_core.transport.sockets import expect_reply

EpisodeRequest = tuple[SceneSeed, StartCommand]


class LockStepRunner:
    def __init__(self, event_loop: EventLoop) -> None:
        self._event_loop = event_loop
        self._clients = event_loop.clients
        self._ui_state = event_loop.ui_state
        self._label: LabelCommand | None = None  # the last one pressed since the latest episode began
        self._is_held = False
        event_loop.on_key_press = self._handle_key_press
        event_loop.tick_callbacks.append(self._raise_on_fault)
        event_loop.set_key_hints(hold="hold", quit="quit")

    def run_episode(self, request: EpisodeRequest) -> EpisodeSummary:
        """Reset the scene, run one episode and return its summary."""
        scene_seed, start = request
        self._clients.call("robot", ResetCommand(scene_seed), Acknowledgment)
        return self._start_episode(start)

    def run_online_training(
        self,
        open_run_request: OpenRun,
        requests: Iterable[EpisodeRequest],
        episodes: list[EpisodeSummary],
        on_policy_update: Callable[[PolicyUpdate], None] = lambda _: None,
    ) -> None:
        """Run `requests`, and append each new episode to `episodes`.

        The learner trains on one episode while the robot runs the next, and the episode after that waits for the new
        weights. That fixes the update-to-data ratio, keeps two cores busy, and makes a run reproducible.
        """
        clients = self._clients
        initial_episode_count = len(episodes)
        replies: list[Message] = [clients.call("learner", open_run_request, PolicyUpdate)]

        def load_new_weights() -> None:
            clients.wait_until(lambda: replies)
            policy_update = expect_reply(replies[0], PolicyUpdate)
            clients.call("policy", UsePolicy(policy_update.policy_path), Acknowledgment)
            on_policy_update(policy_update)

        def submit_latest_episode() -> None:
            # A label key that was pressed just after the episode ended applies to that episode.
            if self._label and self._label.outcome != episodes[-1].outcome:
                store = self._event_loop.workspace.episodes
                episodes[-1] = store.relabel_episode(episodes[-1].episode, self._label.outcome)
            replies.clear()
            clients.send_request("learner", TrainOnEpisode(episodes[-1].episode), replies.append)

        for scene_seed, start in requests:
            clients.call("robot", ResetCommand(scene_seed), Acknowledgment)
            clients.wait_until(lambda: not self._is_held)
            load_new_weights()
            if len(episodes) > initial_episode_count:
                submit_latest_episode()
            self._event_loop.set_key_hints(
                success="success", failure="failure", discard="discard", hold="hold", quit="quit"
            )
            episodes.append(self._start_episode(start))
        if len(episodes) > initial_episode_count:
            load_new_weights()
            submit_latest_episode()
        self._event_loop.set_key_hints(hold="hold", quit="quit")
        load_new_weights()

    def _start_episode(self, start: StartCommand) -> EpisodeSummary:
        self._clients.wait_until(lambda: not self._is_held)
        self._label = None
        return self._clients.call("robot", start, EpisodeSummary)

    def _raise_on_fault(self) -> None:
        status = self._ui_state.robot_status
        if status and status.mode == "fault":
            raise EtudeError(status.stop_reason)

    def _handle_key_press(self, press: KeyPress) -> None:
        ui_state = self._ui_state
        if press.action == "quit":
            raise QuitRequested
        if press.action == "hold" or (press.action == "go" and self._is_held):
            self._is_held = not self._is_held
            ui_state.prompt = "HELD: press Space to go on" if self._is_held else ""
            ui_state.show_message("Holding" if self._is_held else "Going on")
            self._clients.send_message("robot", ModeCommand("hold" if self._is_held else "resume"))
        elif press.action in LABELS_BY_ACTION and press.action in ui_state.key_hints:
            self._label = LABELS_BY_ACTION[press.action]
            ui_state.show_message(f"Episode labelled {self._label.outcome}")
            self._clients.send_message("robot", self._label)
        elif press.action in LABELS_BY_ACTION:
            ui_state.show_message("Only practice episodes take labels")
