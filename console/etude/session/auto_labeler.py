"""Lets the success detector label episodes once it has passed cross-validation on the operator's labels."""

from typing import override

from etude.services.rpc_clients import ServiceClients
from etude.session.interfaces import DetectedOutcome, EpisodeListener
from etude.ui.state import UiState
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.transport.messages import MIN_LABELS, DetectorValidation, ErrorReply, FitDetector, Message

MAX_EPISODES_PER_OUTCOME = 40  # the detector is fitted to the latest successes and failures


def select_training_episodes(episodes: list[EpisodeSummary]) -> list[EpisodeSummary]:
    """Return the latest successes and failures that the operator labeled and that did not end in a fault.

    The detector never trains on its own labels, which would only reinforce its errors.
    """
    usable_episodes = [
        episode
        for episode in episodes
        if episode.step_count and episode.termination_reason != "fault" and not episode.is_auto_labeled
    ]
    successes = [episode for episode in usable_episodes if episode.outcome == "success"]
    failures = [episode for episode in usable_episodes if episode.outcome == "failure"]
    return successes[-MAX_EPISODES_PER_OUTCOME:] + failures[-MAX_EPISODES_PER_OUTCOME:]


class AutoLabeler(EpisodeListener):
    """An `OutcomeDetector` that keeps the reward server's detector fitted to the labels of `episodes`."""

    def __init__(self, clients: ServiceClients, ui_state: UiState, episodes: list[EpisodeSummary]) -> None:
        self._clients = clients
        self._ui_state = ui_state
        self._episodes = episodes
        self._training_episodes: list[EpisodeSummary] = []
        self._is_validated = False

    def update_detector(self) -> None:
        """Refit the detector if its training episodes have changed. Call this after an episode is added."""
        episodes = select_training_episodes(self._episodes)
        if episodes != self._training_episodes and (self._is_validated or len(episodes) >= MIN_LABELS):
            self._training_episodes = episodes
            request = FitDetector([episode.episode for episode in episodes])
            self._clients.send_request("reward", request, self._handle_validation)

    @override
    def on_relabel(self, summary: EpisodeSummary) -> None:
        """Refit the detector to the changed label."""
        self.update_detector()

    def detect_outcome(self) -> DetectedOutcome | None:
        """Return a success as soon as it is predicted, and a failure only for the last frame at the time limit."""
        status = self._ui_state.robot_status
        progress = self._ui_state.latest_progress
        if not (self._is_validated and status and progress):
            return None
        if any(progress.episode == episode.episode for episode in self._episodes):  # a finished episode's prediction
            return None
        is_final_frame = status.mode == "awaiting_label" and progress.step == status.step
        if progress.prediction == "success" and (is_final_frame or status.mode == "running"):
            return "success"
        return "failure" if progress.prediction == "failure" and is_final_frame else None

    def _handle_validation(self, reply: Message) -> None:
        was_validated = self._is_validated
        self._is_validated = isinstance(reply, DetectorValidation) and reply.is_validated
        if isinstance(reply, ErrorReply):
            self._ui_state.show_message(f"The detector failed: {reply.reason}")
        elif isinstance(reply, DetectorValidation) and reply.is_validated and not was_validated:
            coverage_text = f"{reply.coverage:.0%} of your {reply.success_count + reply.failure_count} labels"
            self._ui_state.show_message(f"The detector decided {coverage_text} with no mistake, and labels from now on")
        elif was_validated and not self._is_validated:
            self._ui_state.show_message("The detector is no longer sure enough; the labels are yours again")
