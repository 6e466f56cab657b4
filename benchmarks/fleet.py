"""Simulated robots that share one host's policy server and learner, compared with one robot alone.

The result is each robot's step count when 16 of the latest 20 practice episodes, over all robots, are successes.
"""

import contextlib
import itertools
import multiprocessing
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.reporting import make_argument_parser, print_measurement
from benchmarks.learning import start_unlocked_simulation
from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.lock_step_runner import EpisodeRequest, LockStepRunner
from etude.demo.stages import compute_scene_seed, start_simulation
from etude.ui.state import UiState
from etude_core.metaworld_tasks import DEFAULT_TASK, TASK_INSTRUCTIONS, resolve_task_name
from etude_core.schema.episode_records import SceneSeed, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import OpenRun
from tests.support.cli_driver import HostProcess, run_etude

WINDOW_EPISODES = 20
REQUIRED_SUCCESSES = 16
MAX_STEPS = 20_000  # of all the robots together


def _count_steps_to_success(host: Workspace, series: str) -> tuple[int, bool]:
    """Return the total steps of all robots, and whether the success criterion or `MAX_STEPS` has been reached."""
    episodes = [episode for episode in host.episodes.list_summaries() if episode.start.series == series]
    for count in range(WINDOW_EPISODES, len(episodes) + 1):
        if (
            sum(episode.outcome == "success" for episode in episodes[count - WINDOW_EPISODES : count])
            >= REQUIRED_SUCCESSES
        ):
            return sum(episode.step_count for episode in episodes[:count]), True
    return (steps := sum(episode.step_count for episode in episodes)), steps > MAX_STEPS


def _run_robot(root: Path, task: str, run: OpenRun, robot_index: int) -> None:
    def generate_requests() -> Iterator[EpisodeRequest]:
        for index in itertools.takewhile(lambda _: not (root / "stop").exists(), itertools.count(robot_index * 10**6)):
            seed = compute_scene_seed("practice", run.seed, index)
            yield (
                SceneSeed(task, seed),
                StartCommand(
                    instruction=run.instruction,
                    purpose="practice",
                    series=run.run,
                    max_steps=DemoConfig.max_episode_steps,
                    seed=seed,
                ),
            )

    with (
        contextlib.redirect_stdout(sys.stderr),
        start_simulation(
            config=DemoConfig(), workspace=Workspace(root), device="auto", ui_state=UiState(), as_json=False
        ) as stages,
    ):
        LockStepRunner(stages.event_loop).run_online_training(run, generate_requests(), [])


def _measure_steps_per_robot(host: HostProcess, task: str, run: OpenRun, robot_count: int) -> float:
    roots = [host.root.parent / f"robot-{robot_index}" for robot_index in range(robot_count)]
    for root in roots:
        shutil.rmtree(root, ignore_errors=True)
        run_etude(root, "init", "sim")
        run_etude(root, *host.pair_arguments)
    with multiprocessing.get_context("spawn").Pool(robot_count) as pool:
        pending_result = pool.starmap_async(
            _run_robot, [(root, task, run, robot_index) for robot_index, root in enumerate(roots)]
        )
        while not (_count_steps_to_success(Workspace(host.root), run.run)[1] or pending_result.ready()):
            time.sleep(4)
        for root in roots:
            (root / "stop").touch()
        pending_result.get()
    return _count_steps_to_success(Workspace(host.root), run.run)[0] / robot_count


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--task", type=resolve_task_name, default=DEFAULT_TASK)
    parser.add_argument("--robots", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("benchmark-results/fleet"))
    options = parser.parse_args()
    instruction = Instruction.parse(TASK_INSTRUCTIONS[options.task])
    steps = []
    with start_unlocked_simulation(options.results) as stages:
        pretraining = stages.pretrain_policy(
            DemoOptions(
                task=options.task, instruction=instruction, steps=1, seed=0, reward_source="rewind", device="auto"
            )
        )
    with contextlib.closing(HostProcess(stages.event_loop.workspace.root)) as host:
        for seed in range(options.seeds):
            names = {
                robot_count: f"{options.task}-{robot_count}-robots-seed{seed}" for robot_count in (options.robots, 1)
            }
            runs = {
                robot_count: OpenRun(run=name, instruction=instruction, pretraining=pretraining, seed=seed, episodes=[])
                for robot_count, name in names.items()
            }
            steps.append(
                [_measure_steps_per_robot(host, options.task, run, robot_count) for robot_count, run in runs.items()]
            )
            print_measurement(options.json, f"steps_each_seed_{seed}", *steps[-1])
    print_measurement(options.json, "steps_each", *np.mean(steps, 0).tolist())


if __name__ == "__main__":
    main()
