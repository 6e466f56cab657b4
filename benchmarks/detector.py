"""The success detector after 30 labels, on the practice episodes that `benchmarks.learning` stored.

A task's runs are merged in the order of their episodes. The first 15 successes and 15 failures train it, and up to 100
later ones of each class test it, frame by frame as in practice.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude.demo.config import DemoConfig
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import MIN_LABELS
from etude_reward.models.success_detector import LabeledEpisode, SuccessDetector

MAX_TEST_EPISODES_PER_CLASS = 100

EpisodeEntry = tuple[int, str, Workspace]  # the episode's index in its run, its name and its workspace


def _load_episodes(entries: list[EpisodeEntry]) -> list[LabeledEpisode]:
    def load_episode(name: str, workspace: Workspace) -> LabeledEpisode:
        episode = workspace.episodes.load(name)
        return LabeledEpisode.from_episode(
            episode, FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu")).get(episode)
        )

    return [load_episode(name, workspace) for _, name, workspace in entries]


def measure_task(task: str, successes: list[EpisodeEntry], failures: list[EpisodeEntry]) -> Measurements:
    """Train and test a detector. The baseline of each count is the number of episodes tested."""
    per_class_count = MIN_LABELS // 2
    detector = SuccessDetector(_load_episodes(successes[:per_class_count] + failures[:per_class_count]))
    yield f"{task}_proved", detector.validation.is_validated
    if min(len(successes), len(failures)) > per_class_count:
        success_predictions, failure_predictions = (
            np.array(
                [
                    detector.predict_outcome(detector.compute_max_score(episode.thumbnails))
                    for episode in _load_episodes(
                        entries[per_class_count : per_class_count + MAX_TEST_EPISODES_PER_CLASS]
                    )
                ]
            )
            for entries in (successes, failures)
        )
        yield f"{task}_successes_decided", int((success_predictions != "unsure").sum()), len(success_predictions)
        yield f"{task}_failures_decided", int((failure_predictions != "unsure").sum()), len(failure_predictions)
        yield f"{task}_false_successes", int((failure_predictions == "success").sum()), len(failure_predictions)
        yield f"{task}_false_failures", int((success_predictions == "failure").sum()), len(success_predictions)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--results", type=Path, default=Path("benchmark-results/learning"))
    options = parser.parse_args()
    episodes_by_task: dict[str, dict[str, list[EpisodeEntry]]] = defaultdict(lambda: defaultdict(list))
    for workspace in map(Workspace, options.results.glob("workspace-*")):
        for summary in workspace.episodes.list_summaries():
            if summary.scene_seed and (summary.start.purpose, summary.start.max_steps) == (
                "practice",
                DemoConfig.max_episode_steps,
            ):
                episodes_by_task[summary.scene_seed.task][summary.outcome].append(
                    (summary.scene_seed.seed % 2**31, summary.episode, workspace)
                )
    if not episodes_by_task:
        raise SystemExit(f"{options.results} has no practice; run `python -m benchmarks.learning` first.")
    for task, episodes_by_outcome in episodes_by_task.items():
        for measurement in measure_task(
            task, sorted(episodes_by_outcome["success"]), sorted(episodes_by_outcome["failure"])
        ):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
