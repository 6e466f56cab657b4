"""The objects that a command passes to the episode runner to extend it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from etude_core.schema.episode_records import EpisodeSummary, StartCommand

type DetectedOutcome = Literal["success", "failure"]


class EpisodeListener:
    """Receives the runner's events. A subclass overrides the methods that it needs."""

    def on_episode_start(self) -> None:
        """Handle the start of an episode, just before the robot gets its command."""

    def on_relabel(self, summary: EpisodeSummary) -> None:
        """Handle a changed label. `summary` has the new one."""


class OutcomeDetector(Protocol):
    """Labels episodes in place of the operator."""

    def detect_outcome(self) -> DetectedOutcome | None:
        """Return the outcome that ends the running episode now, or None. Called on every tick."""


class ResetStrategy(Protocol):
    """Restores the scene between episodes."""

    def reset_scene(self, last_episode: EpisodeSummary, run_reset_episode: Callable[[StartCommand], bool]) -> bool:
        """Return True if the next episode may start without the start key.

        The arm is at the home pose. `run_reset_episode` runs one episode and homes the arm, and returns False if
        either was interrupted.
        """

    def on_reset_confirmed(self) -> None:
        """Handle the operator's confirmation that the present scene is a valid initial state."""


class ManualReset:
    """The `ResetStrategy` in which the operator restores the scene and presses the start key."""

    def reset_scene(self, last_episode: EpisodeSummary, run_reset_episode: Callable[[StartCommand], bool]) -> bool:
        """Return False, so that the runner waits for the start key."""
        return False

    def on_reset_confirmed(self) -> None:
        """Do nothing."""


@dataclass(frozen=True)
class KeyHandler:
    """What one of `key_dispatch.LEARNER_ACTIONS` does."""

    hint: str
    callback: Callable[[], None]
