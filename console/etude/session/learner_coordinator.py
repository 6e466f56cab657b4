"""Sends episodes to the learner and its new weights to the policy server, without ever blocking the robot."""

import logging
from collections.abc import Callable
from functools import partial
from typing import override

from etude.services.event_loop import EventLoop
from etude.session.interfaces import EpisodeListener, KeyHandler
from etude.training.runs import TrainingRun
from etude_core.config.training_config import TrainingConfig
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.transport.messages import (
    Acknowledgment,
    ErrorReply,
    Message,
    OpenRun,
    PolicyUpdate,
    TrainOnEpisode,
    UsePolicy,
)

logger = logging.getLogger(__name__)


class LearnerCoordinator(EpisodeListener):
    """Keeps the learner's replay buffer in sync with `episodes`, and the policy server at the newest version.

    A `config` of None selects that of the run's pretraining. `on_update` gets every `PolicyUpdate`, even a stale one.
    """

    def __init__(
        self,
        event_loop: EventLoop,
        run: TrainingRun,
        episodes: list[EpisodeSummary],
        config: TrainingConfig | None = None,
        on_update: Callable[[PolicyUpdate], None] = lambda update: None,
    ) -> None:
        self._clients = event_loop.clients
        self._ui_state = event_loop.ui_state
        self._run = run
        self._episodes = episodes
        self._config = config
        self._on_update = on_update
        self._version = run.active_version
        self._is_frozen = run.pinned_version is not None
        self._is_open = False
        self._submitted_count = 0  # of `episodes`
        self._freeze_generation = 0  # a reply to a request from before a freeze is not used after it

    @property
    def key_handlers(self) -> dict[str, KeyHandler]:
        """The handlers of the freeze and rollback keys, by action."""
        return {
            "freeze": KeyHandler("freeze learning", self.toggle_freeze),
            "back": KeyHandler("roll back", self.roll_back_policy),
        }

    def open_run(self) -> None:
        """Load the active version into the policy server, and start the learner on the stored episodes."""
        self._run.save()
        self._clients.call("policy", UsePolicy(self._run.require_version_path(self._version)), Acknowledgment)
        logger.info("Run %s starts at policy version %d", self._run.name, self._version)
        self._show_policy_status()
        self._is_open = True
        self._rebuild_replay(len(self._episodes))

    def submit_episodes(self) -> None:
        """Send the learner every episode that it does not have, unless learning is frozen."""
        if not self._is_frozen:
            for episode in self._episodes[self._submitted_count :]:
                self._send_to_learner(TrainOnEpisode(episode.episode))
            self._submitted_count = len(self._episodes)

    @override
    def on_episode_start(self) -> None:
        """Submit the previous episode. Until now, its label could be undone before it had trained anything."""
        self.submit_episodes()

    @override
    def on_relabel(self, summary: EpisodeSummary) -> None:
        """Rebuild the replay buffer if the learner may have used the old label."""
        # Before `open_run`, the learner has no labels, and the pretrained model may not exist.
        if self._is_open and summary not in self._episodes[self._submitted_count :]:
            self._rebuild_replay(self._submitted_count)

    def toggle_freeze(self) -> None:
        """Pin the version in use, or resume learning from it."""
        self._is_frozen = not self._is_frozen
        self._freeze_generation += 1
        logger.info("Learning %s at policy version %d", "frozen" if self._is_frozen else "resumed", self._version)
        self._ui_state.show_message("Learning is frozen" if self._is_frozen else "Learning goes on")
        if self._is_frozen:
            self._run.pin_version(self._version)
        self._rebuild_replay(self._submitted_count, restart_from=self._version)
        self._show_policy_status()

    def roll_back_policy(self) -> None:
        """Switch to the previous version, and freeze learning."""
        self._is_frozen = True
        self._swap_weights(self._run.get_previous_version(self._version))
        self._run.pin_version(self._version)
        self._ui_state.show_message(f"Back at version {self._version}, with learning frozen")

    def _rebuild_replay(self, episode_count: int, restart_from: int | None = None) -> None:
        """Make the learner reload the first `episode_count` episodes with their present labels."""
        if self._is_frozen:
            return
        self._submitted_count = episode_count
        request = OpenRun(
            run=self._run.name,
            instruction=self._run.instruction,
            pretraining=self._run.pretrain_request,
            seed=0,
            episodes=[episode.episode for episode in self._episodes[:episode_count]],
            keep_versions=True,
            restart_from=restart_from,
            config=self._config,
        )
        self._send_to_learner(request)

    def _send_to_learner(self, request: OpenRun | TrainOnEpisode) -> None:
        self._clients.send_request("learner", request, partial(self._handle_learner_reply, self._freeze_generation))

    def _handle_learner_reply(self, freeze_generation: int, reply: Message) -> None:
        if isinstance(reply, ErrorReply):
            logger.warning("The learner failed: %s", reply.reason)
            self._ui_state.show_message(f"The learner failed: {reply.reason}")
            # The first failure is the cause: after a failed `OpenRun`, each later request finds no open run.
            self._ui_state.learner_error = self._ui_state.learner_error or reply.reason
            self._show_policy_status()
        elif isinstance(reply, PolicyUpdate):
            self._ui_state.learner_error = ""
            for warning in reply.warnings:
                if warning not in self._ui_state.learner_warnings:
                    logger.warning("%s", warning)
                    self._ui_state.learner_warnings.append(warning)
            self._on_update(reply)
            if not self._is_frozen and freeze_generation == self._freeze_generation:
                if self._run.pinned_version is not None:
                    self._run.pin_version(None)
                self._swap_weights(reply.version)

    def _swap_weights(self, version: int) -> None:
        logger.info("Swapping policy weights from version %d to version %d", self._version, version)
        self._version = version
        request = UsePolicy(self._run.get_version_path(version))
        self._clients.send_request("policy", request, self._ui_state.show_error_reply)
        self._show_policy_status()

    def _show_policy_status(self) -> None:
        activity = "frozen" if self._is_frozen else "NOT LEARNING" if self._ui_state.learner_error else "learning"
        self._ui_state.policy = f"version {self._version}, {activity}"
