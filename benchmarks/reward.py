"""ReWiND's reward metrics on its 17 unseen Meta-World tasks, controls for elapsed time, and the value's metrics."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import pearsonr, spearmanr

from benchmarks import instructions, reachability
from benchmarks.common.paraphrases import TEST_PARAPHRASES
from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from benchmarks.common.rewind_tasks import HELD_OUT_TASKS, REWARD_TEST_TASKS
from benchmarks.learning import start_unlocked_simulation
from etude.demo.config import DemoOptions
from etude.demo.stages import DemoStages
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS
from etude_core.schema.episode_records import SceneSeed, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.vision.thumbnails import compute_pooled_features
from etude_reward.models.progress_model import ProgressModel

DEMONSTRATION_COUNT = 5  # per task
ROLLOUT_COUNT = 2  # per task and outcome class
TARGET_OFFSETS_M = [0.02 * 1.5**power for power in range(10)]  # up to the width of the table


def _collect_failures(stages: DemoStages, task: str, is_near_miss: bool) -> list[str]:
    """Record failures: random actions, or the scripted demonstrator with an offset that grows until it fails."""
    series = f"{'near-successes' if is_near_miss else 'failures'}.{task}"
    start = StartCommand(
        Instruction.parse(TASK_INSTRUCTIONS[task]), "demonstration", series, stages.config.max_episode_steps
    )
    seeds = itertools.count(
        max(
            (summary.scene_seed.seed + 1 for summary in stages.episodes_by_series[series] if summary.scene_seed),
            default=2000,
        )
    )
    while (
        len(
            failure_names := [
                summary.episode for summary in stages.episodes_by_series[series] if summary.outcome == "failure"
            ]
        )
        < ROLLOUT_COUNT
    ):
        seed = next(seeds)
        for target_offset_m in (
            TARGET_OFFSETS_M if is_near_miss else TARGET_OFFSETS_M[:1]
        ):  # in some layouts, the arm succeeds at every offset
            stages.run_episode(SceneSeed(task, seed, not is_near_miss, target_offset_m), start)
            if stages.episodes_by_series[series][-1].outcome == "failure":
                break
    return failure_names


def _plot_confusion(confusion: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 7), dpi=100, layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(confusion, vmin=0), label="progress at the end of a demonstration")
    axes.set_xticks(range(len(REWARD_TEST_TASKS)), REWARD_TEST_TASKS, rotation=90)
    axes.set_yticks(range(len(REWARD_TEST_TASKS)), REWARD_TEST_TASKS)
    axes.set(xlabel="instruction", ylabel="video")
    figure.savefig(path)


def measure_progress_model(stages: DemoStages, plot_path: Path) -> Measurements:
    """Yield each metric's mean over the test tasks, and plot the confusion matrix to `plot_path`."""
    workspace = stages.event_loop.workspace
    task = REWARD_TEST_TASKS[0]
    name = stages.pretrain_policy(
        DemoOptions(
            task=task,
            instruction=Instruction.parse(TASK_INSTRUCTIONS[task]),
            steps=1,
            seed=0,
            reward_source="rewind",
            device="auto",
        )
    ).reward
    cache = FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu"))
    model = ProgressModel.load(workspace.get_model_path(str(name)), cache.encoders.spec)

    def load_videos(episodes: list[str]) -> list[np.ndarray]:
        return [compute_pooled_features(cache.get(workspace.episodes.load(episode))) for episode in episodes]

    def predict_progress(video: np.ndarray, text: str) -> np.ndarray:
        return model.predict_progress(cache.encoders.encode_text(text), video)

    def correlate_with_time(video: np.ndarray, text: str, spearman: bool = True) -> float:
        return float((spearmanr if spearman else pearsonr)(predict_progress(video, text), np.arange(len(video)))[0])

    def compute_stall_gain(video: np.ndarray, text: str, stall_index: int) -> float:
        progress = predict_progress(video[np.minimum(np.arange(stall_index + len(video)), stall_index)], text)
        return float(progress[stall_index:].max() - progress[stall_index])

    rows = []
    confusion = []
    for task in REWARD_TEST_TASKS:
        text = TASK_INSTRUCTIONS[task]
        demo_videos = load_videos(stages.collect_demonstrations(task, DEMONSTRATION_COUNT))
        classes = (
            load_videos(_collect_failures(stages, task, False)),
            load_videos(_collect_failures(stages, task, True)),
            demo_videos[:ROLLOUT_COUNT],
        )
        final_progress = np.array([[predict_progress(video, text)[-1] for video in rollouts] for rollouts in classes])
        confusion.append(
            [
                np.mean([predict_progress(video, TASK_INSTRUCTIONS[instruction_task])[-1] for video in demo_videos])
                for instruction_task in REWARD_TEST_TASKS
            ]
        )
        row = {
            "pearson": [correlate_with_time(video, text, spearman=False) for video in demo_videos],
            "spearman": [correlate_with_time(video, text) for video in demo_videos],
            "rollout_rank": spearmanr(final_progress.ravel(), np.repeat(range(len(classes)), ROLLOUT_COUNT))[0],
            "rollout_gap": np.diff(final_progress.mean(1)),
            "rewording": [
                correlate_with_time(video, paraphrase)
                for video in demo_videos
                for paraphrase in (text, *TEST_PARAPHRASES[task])
            ],
            "stalled_gain": [
                compute_stall_gain(video, text, stall_index)
                for video in demo_videos
                for stall_index in (0, len(video) // 2)
            ],
            "rewound_end": [
                predict_progress(np.concatenate([video, video[-2::-1]]), text)[-1] for video in demo_videos
            ],
            "reversed_end": [predict_progress(video[::-1].copy(), text)[-1] for video in demo_videos],
        }
        rows.append({metric: float(np.mean(values)) for metric, values in row.items()})
    for metric in rows[0]:
        yield metric, float(np.mean([row[metric] for row in rows]))
    yield "pearson_on_the_eight", float(np.mean([row["pearson"] for row in rows[: len(HELD_OUT_TASKS)]]))
    matrix = np.array(confusion)
    yield "right_instruction_end", float(np.diag(matrix).mean())
    yield "wrong_instruction_end", float(matrix[~np.eye(len(matrix), dtype=bool)].mean())
    _plot_confusion(matrix, plot_path)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--results", type=Path, default=Path("benchmark-results/reward"), help="for confusion.png")
    parser.add_argument("--table", type=Path, default=instructions.RESULTS_DIRECTORY, help="shared with that benchmark")
    options = parser.parse_args()
    with start_unlocked_simulation(options.results) as stages:
        measurements = list(measure_progress_model(stages, options.results / "confusion.png"))
    for measurement in [*measurements, *reachability.measure_reachability(options.table)]:
        print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
