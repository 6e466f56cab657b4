"""ReWiND's Meta-World protocol through the real runtime: the learned reward, against success labels alone.

It resumes. Copies with the same --results divide the runs between them.
"""

import contextlib
import fcntl
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.reporting import make_argument_parser, print_measurement
from benchmarks.common.rewind_tasks import HELD_OUT_TASKS
from etude.demo.config import DemoConfig, DemoOptions, make_single_task_config
from etude.demo.stages import DemoStages, start_simulation
from etude.ui.state import UiState, compute_success_rate
from etude_core.errors import EtudeError
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS, resolve_task_name
from etude_core.parallel_map import map_in_parallel
from etude_core.schema.instruction import Instruction
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace

EVALUATION_DIVISORS = (8, 4, 2, 1)  # the policy is evaluated after the total steps divided by each
TARGET_SUCCESS_RATE = 0.8
BOOTSTRAP_SAMPLE_COUNT = 2000


@contextlib.contextmanager
def start_unlocked_simulation(results_directory: Path, config: DemoConfig | None = None) -> Iterator[DemoStages]:
    """Start a simulation in the first workspace that no other copy has locked. Its progress goes to stderr."""
    for index in itertools.count():
        workspace = Workspace(results_directory.resolve() / f"workspace-{index}")
        with contextlib.suppress(EtudeError), workspace.acquire_lock():
            break
    with (
        contextlib.redirect_stdout(sys.stderr),
        start_simulation(config or DemoConfig(), workspace, "auto", UiState("Benchmark"), as_json=False) as stages,
    ):
        yield stages


def _list_evaluation_steps(step_count: int) -> list[int]:
    return [step_count // divisor for divisor in EVALUATION_DIVISORS]


def _measure_curve(stages: DemoStages, options: DemoOptions, curve_path: Path) -> None:
    """Practice and evaluate, and store each success rate in `curve_path` by its step count."""
    # With no practice episodes here, any stored points belong to a run in another copy's workspace.
    is_resumed = curve_path.exists() and stages.list_practice_episodes(options)
    curve = json.loads(curve_path.read_text()) if is_resumed else {}
    pretrain_request = stages.pretrain_policy(options)
    for step_count in _list_evaluation_steps(options.steps):
        if str(step_count) not in curve:
            stages.run_online_training(replace(options, steps=step_count), pretrain_request)
            curve[str(step_count)] = compute_success_rate(stages.evaluate_policy(options, "after", step_count))
            write_atomically(curve_path, json.dumps(curve).encode())


def _read_curve(options: DemoOptions, results_directory: Path) -> list[float] | None:
    """Return the run's success rate at each evaluation, or None if one is missing."""
    path = results_directory / f"{options.run_name}.json"
    curve = json.loads(path.read_text()) if path.exists() else {}
    expected_keys = [str(step_count) for step_count in _list_evaluation_steps(options.steps)]
    return [curve[key] for key in expected_keys] if set(expected_keys) <= set(curve) else None


def _select_config(options: DemoOptions) -> DemoConfig:
    return make_single_task_config(DemoConfig(), options.task) if options.demonstration_count else DemoConfig()


def _measure_runs(results_directory: Path, runs: list[DemoOptions]) -> None:
    """Measure each of `runs` that is neither finished nor locked by another copy."""
    for config, group in itertools.groupby(runs, _select_config):
        with start_unlocked_simulation(results_directory, config) as stages:
            for run in group:
                lock_path = results_directory / f".{run.run_name}.lock"
                with lock_path.open("w") as lock_file, contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not _read_curve(run, results_directory):
                        _measure_curve(stages, run, results_directory / f"{run.run_name}.json")


def compute_interquartile_mean(rates: np.ndarray) -> np.ndarray:
    """Return the mean of the middle half of `rates` [..., seeds, tasks], with shape [...]."""
    sorted_rates = np.sort(rates.reshape(*rates.shape[:-2], -1))
    count = sorted_rates.shape[-1]
    return sorted_rates[..., count // 4 : count - count // 4].mean(-1)


def compute_steps_to_reach(target_rate: float, step_counts: list[int], rates: np.ndarray) -> float:
    """Return the step at which `rates` first reach `target_rate`, interpolated linearly, or infinity if never."""
    if not (indices := np.flatnonzero(rates >= target_rate)).size:
        return float("inf")
    segment = slice(max(0, int(indices[0]) - 1), int(indices[0]) + 1)
    return float(np.interp(target_rate, rates[segment], step_counts[segment]))


def summarize_rates(rates: np.ndarray, tasks: list[str], step_counts: list[int]) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's name and its value for each reward, from `rates` [rewards, seeds, tasks, evaluations].

    Intervals are 95% bootstrap intervals, from resampling the seeds within each task.
    """
    final_rates = rates[..., -1]
    seed_count = final_rates.shape[1]
    yield "seeds", [seed_count]
    yield from zip(tasks, final_rates.mean(1).T.tolist(), strict=True)
    seed_indices = np.random.default_rng(0).integers(seed_count, size=(BOOTSTRAP_SAMPLE_COUNT, seed_count, len(tasks)))
    resampled_rates = final_rates[:, seed_indices, np.arange(len(tasks))]
    for name, statistic in (("mean", lambda rates: rates.mean((-2, -1))), ("iqm", compute_interquartile_mean)):
        yield name, statistic(final_rates).tolist()
        for bound, quantile in (("low", 0.025), ("high", 0.975)):
            yield f"{name}_{bound}", np.quantile(statistic(resampled_rates), quantile, axis=1).tolist()
    mean_curves = rates.mean((1, 2))
    for step_count, values in zip(step_counts, mean_curves.T.tolist(), strict=True):
        yield f"mean_at_{step_count}", values
    yield "steps_to_80_percent", [compute_steps_to_reach(TARGET_SUCCESS_RATE, step_counts, c) for c in mean_curves]


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument(
        "tasks", nargs="*", type=resolve_task_name, default=HELD_OUT_TASKS, help="(default: the paper's eight)"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--demonstrations", type=int, default=0, help="of each task itself, in place of other tasks")
    parser.add_argument("--reward", choices=("rewind", "value", "both"), default="rewind")
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--ray", metavar="ADDRESS", help="a cluster whose machines see --results at the same path")
    parser.add_argument("--results", type=Path, default=Path("benchmark-results/learning"))
    arguments = parser.parse_args()
    rewards = [arguments.reward] if arguments.no_baseline else [arguments.reward, "sparse"]
    tasks = list(arguments.tasks)
    results_directory = arguments.results.resolve()
    runs = [
        DemoOptions(
            task=task,
            instruction=Instruction.parse(TASK_INSTRUCTIONS[task]),
            steps=arguments.steps,
            seed=seed,
            reward_source=reward,
            device="auto",
            demonstration_count=arguments.demonstrations,
        )
        for seed, reward, task in itertools.product(range(arguments.seeds), rewards, tasks)
    ]
    if unfinished_runs := [run for run in runs if not _read_curve(run, results_directory)]:
        batches = [[run] for run in unfinished_runs] if arguments.ray else [unfinished_runs]
        list(map_in_parallel(partial(_measure_runs, results_directory), batches, arguments.ray, cpus_per_task=2))
    if not all(curves := [_read_curve(run, results_directory) for run in runs]):
        sys.exit("Another copy is still running; it will print the results.")
    rates = np.array(curves).reshape(arguments.seeds, len(rewards), len(tasks), -1).swapaxes(0, 1)
    for name, values in summarize_rates(rates, tasks, _list_evaluation_steps(arguments.steps)):
        print_measurement(arguments.json, name, *values)


if __name__ == "__main__":
    main()
