"""Meta-World's grasping tasks from a few demonstrations, through the real runtime: success, robustness and cost.

It resumes. Each task has a workspace under --results, so copies with different tasks can run in parallel.
Progress goes to stderr.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from benchmarks.common.demo_runs import add_run_flags, measure_run
from benchmarks.common.reporting import make_argument_parser, print_measurement
from etude.demo.config import DemoConfig, DemoOptions, make_single_task_config
from etude_core.config.training_settings import TrainingSettings
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS, resolve_task_name
from etude_core.schema.episode_records import Disturbance
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace


@dataclass(frozen=True)
class Suite:
    tasks: tuple[str, ...]
    camera_names: tuple[str, ...]
    demonstration_count: int
    seed_count: int
    step_count: int


IBRL_TASKS = ("assembly", "box-close", "coffee-push", "stick-pull")
SUITES = {
    "default": Suite(
        ("pick-place", *IBRL_TASKS), ("corner", "wrist"), demonstration_count=10, seed_count=2, step_count=30_000
    ),
    "ibrl": Suite(IBRL_TASKS, ("corner4",), demonstration_count=3, seed_count=1, step_count=40_000),
}
CAMERA_DISTURBANCES: tuple[Disturbance, ...] = ("light", "camera_shift", "frozen_camera")
# Their object lies free on the table, so the task remains feasible after it is moved.
MOVABLE_OBJECT_TASKS = ("pick-place", "pick-place-wall", "push", "push-wall", "basketball", "shelf-place")
SUCCESS_ROWS = ("success_before", "success_after", *CAMERA_DISTURBANCES, "object_moved")
COST_ROWS = ("seconds", "peak_gb")


def summarize_runs(runs_by_task: dict[str, list[dict[str, float]]]) -> dict[str, float]:
    """Return each task's means over its seeds, their mean and minimum over the tasks, and the maximum costs."""
    summary = {}
    task_means: dict[str, list[float]] = defaultdict(list)
    for task, runs in runs_by_task.items():
        for row in SUCCESS_ROWS:
            if all(row in run for run in runs):
                summary[f"{task}_{row}"] = fmean(run[row] for run in runs)
                task_means[row].append(summary[f"{task}_{row}"])
    for row, means in task_means.items():
        summary[f"mean_{row}"] = fmean(means)
        summary[f"min_{row}"] = min(means)
    for row in CAMERA_DISTURBANCES:
        if row in task_means:
            summary[f"mean_{row}_drop"] = summary["mean_success_after"] - summary[f"mean_{row}"]
    for row in COST_ROWS:
        summary[f"max_{row}"] = max(run[row] for runs in runs_by_task.values() for run in runs)
    return summary


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("tasks", nargs="*", type=resolve_task_name, help="(default: those of the suite)")
    parser.add_argument("--suite", choices=SUITES, default="default", help="ibrl: IBRL's tasks, camera and counts")
    parser.add_argument("--seeds", type=int, help="(default: 2, or 1 with ibrl)")
    parser.add_argument("--steps", type=int, help="of practice (default: 30000, or 40000 with ibrl)")
    parser.add_argument("--demonstrations", type=int, help="(default: 10, or 3 with ibrl)")
    add_run_flags(parser, default_results="benchmark-results/grasping")
    arguments = parser.parse_args()
    suite = SUITES[arguments.suite]
    runs_by_task: dict[str, list[dict[str, float]]] = defaultdict(list)
    for seed in range(arguments.seeds or suite.seed_count):
        for task in arguments.tasks or suite.tasks:
            workspace = Workspace(arguments.results.resolve() / arguments.suite / task)
            options = DemoOptions(
                task=task,
                instruction=Instruction.parse(TASK_INSTRUCTIONS[task]),
                steps=arguments.steps or suite.step_count,
                seed=seed,
                reward_source=arguments.reward,
                device=arguments.device,
                demonstration_count=arguments.demonstrations or suite.demonstration_count,
            )
            settings = TrainingSettings.load(workspace.root, arguments.set)
            config = DemoConfig(evaluation_episode_count=arguments.episodes, settings=settings)
            disturbances = [*CAMERA_DISTURBANCES]
            if task in MOVABLE_OBJECT_TASKS:
                disturbances.append("object_moved")
            run = measure_run(
                options,
                make_single_task_config(config, task, suite.camera_names),
                workspace,
                disturbances=() if arguments.no_robustness else disturbances,
            )
            runs_by_task[task].append(run)
            for row in (*SUCCESS_ROWS, *COST_ROWS):
                if row in run:
                    print_measurement(arguments.json, f"{task}_seed_{seed}_{row}", run[row])
    for name, value in summarize_runs(runs_by_task).items():
        print_measurement(arguments.json, name, value)


if __name__ == "__main__":
    main()
