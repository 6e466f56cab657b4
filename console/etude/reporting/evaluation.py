"""The success rate of one policy version in one evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from etude.reporting.statistics import compute_wilson_interval
from etude.training.names import SeriesName
from etude_core.schema.episode_records import EpisodeSummary


@dataclass(frozen=True)
class EvaluationResult:
    """The counts of successful and of labeled episodes of one version, and of those that the rate leaves out."""

    version: int
    successes: int
    episodes: int
    discarded: int = 0
    interrupted: int = 0  # ended by a quit or a fault, and never labeled
    deleted: int = 0  # in the trash

    @classmethod
    def from_episodes(
        cls, series: SeriesName, episodes: list[EpisodeSummary], deleted_episodes: Sequence[EpisodeSummary] = ()
    ) -> Self:
        """Count the `episodes` and `deleted_episodes` of `series`. An episode with an intervention is not a success."""
        series_name = str(series)
        attempted = [episode for episode in episodes if episode.start.series == series_name]
        labeled = [episode for episode in attempted if episode.is_labeled]
        success_count = sum(episode.outcome == "success" and not episode.operator_steps for episode in labeled)
        return cls(
            version=series.version,
            successes=success_count,
            episodes=len(labeled),
            discarded=sum(episode.outcome == "discarded" for episode in attempted),
            interrupted=sum(episode.outcome == "unlabelled" for episode in attempted),
            deleted=sum(episode.start.series == series_name for episode in deleted_episodes),
        )

    @property
    def json_fields(self) -> dict[str, object]:
        """The public fields of `etude eval --json`."""
        return {
            "version": self.version,
            "successes": self.successes,
            "episodes": self.episodes,
            "success_rate": self.successes / self.episodes if self.episodes else None,
            "interval": compute_wilson_interval(self.successes, self.episodes),
            "discarded": self.discarded,
            "interrupted": self.interrupted,
        }

    def __str__(self) -> str:
        low, high = compute_wilson_interval(self.successes, self.episodes)
        rate = f"{self.successes / self.episodes:.0%}" if self.episodes else "no result"
        counts = f"{self.successes} of {self.episodes}"
        excluded = f"{self.discarded} discarded, {self.interrupted} interrupted"
        if self.deleted:
            excluded += f", {self.deleted} deleted"
        return (
            f"Version {self.version}: {rate}, {counts} (95% interval {low:.0%} to {high:.0%}); not counted: {excluded}"
        )
