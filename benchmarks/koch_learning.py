"""Success before and after practice on the Koch emulator, in real time through the real commands and driver.

Demonstrations and practice use the training lighting. Evaluation uses the other lighting, on held-out layouts.
An interrupted run resumes where it stopped, and a larger --minutes continues a finished one.
"""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude_core.schema.episode_records import EpisodePurpose, EpisodeSummary
from etude_core.storage.workspace import Workspace
from etude_robot.emulators.koch.tasks import TASKS
from tests.support.cli_driver import CliDriver, is_workspace_unlocked, run_etude, start_emulator, wait_until
from tests.support.industrial_emulators import initialize_workspace
from tests.support.koch_operator import DEMONSTRATION_TIME_LIMIT_S, KochOperator
from tests.support.scripted_operator import teach_koch_home

OTHER_TASK_DEMONSTRATION_COUNT = 5  # of each other task, with --undemonstrated
FIRST_EVALUATION_SEED = 1000  # demonstrations count from 0
FIRST_PRACTICE_SEED = 100_000
MAX_STALLED_RESTARTS = 3  # of a stage, in succession, that add no episode


class KochBenchmark:
    """Each stage derives what remains to be done from the workspace and from its `results.json`."""

    def __init__(self, workspace: Workspace, options: argparse.Namespace) -> None:
        self._workspace = workspace
        self._options = options
        self._overrides = [argument for setting in options.set for argument in ("--set", setting)]
        self._results_path = workspace.root / "results.json"
        self._results: dict[str, Any] = {"trained": False, "evaluations": {}, "practice": [], "figures": {}}
        if self._results_path.exists():
            self._results = json.loads(self._results_path.read_text())

    def _save_results(self) -> None:
        temporary_path = self._results_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(self._results, indent=1))
        temporary_path.replace(self._results_path)

    def _list_episodes(self, purpose: EpisodePurpose, task: str) -> list[EpisodeSummary]:
        return [
            episode
            for episode in self._workspace.episodes.list_summaries()
            if episode.start.purpose == purpose and episode.start.instruction.text == TASKS[task].instruction
        ]

    def _compute_practice_minutes(self) -> float:
        return sum(episode.duration_s for episode in self._list_episodes("practice", self._options.task)) / 60

    @contextlib.contextmanager
    def _open_operator(self, task: str, lighting: str, *command: str) -> Iterator[KochOperator]:
        """Start a new emulator and the `etude` command, and yield once an episode can start."""
        root = self._workspace.root
        wait_until(lambda: is_workspace_unlocked(root))
        with (
            start_emulator(root, tuple(self._options.size)) as emulator,
            CliDriver(root, *command, "--instruction", TASKS[task].instruction) as cli,
        ):
            emulator(f"light {lighting}")
            if not (root / "calibration" / "home.json").exists():
                try:
                    teach_koch_home(cli, emulator)
                    cli.wait_for_event("prompt", "Press")
                except RuntimeError as error:  # the command exited or stalled, so the stage restarts
                    raise ChildProcessError(error) from error
            operator = KochOperator(cli, emulator, task)
            operator.wait_until_ready()
            yield operator
            operator.quit_command()

    def _run_with_restarts(self, run_stage: Callable[[], None]) -> None:
        """Call `run_stage` again if its command exits or stalls, unless that repeats with no new episode."""
        stalled_count = 0
        while True:
            episode_count = len(self._workspace.episodes.list_summaries())
            try:
                return run_stage()
            except (ChildProcessError, TimeoutError) as error:
                has_progressed = len(self._workspace.episodes.list_summaries()) > episode_count
                stalled_count = 0 if has_progressed else stalled_count + 1
                if stalled_count >= MAX_STALLED_RESTARTS:
                    raise
                print(f"Restarting the stage after {error!r}", file=sys.stderr)

    def _record_demonstrations(self, task: str, count: int) -> None:
        def count_successes() -> int:
            return sum(episode.outcome == "success" for episode in self._list_episodes("demonstration", task))

        if count_successes() >= count:
            return
        with self._open_operator(task, "training", "record", "--episodes", "1000") as operator:
            while count_successes() < count:
                seed = len(self._list_episodes("demonstration", task))
                if seed > 2 * count + 5:
                    raise RuntimeError(f"only {count_successes()} of {seed} demonstrations of {task} succeeded")
                operator.run_episode(seed, DEMONSTRATION_TIME_LIMIT_S)

    def _evaluate(self, results: list[dict[str, Any]], *arguments: str) -> None:
        """Append to `results` until it has `--episodes` entries."""
        options = self._options
        if len(results) >= options.episodes:
            return
        with self._open_operator(options.task, options.lighting, "eval", "--episodes", "1000", *arguments) as operator:
            while len(results) < options.episodes:
                results.append(vars(operator.run_episode(FIRST_EVALUATION_SEED + len(results), options.time_limit)))
                self._save_results()

    def _measure_success(self, name: str, *arguments: str) -> float:
        results = self._results["evaluations"].setdefault(f"{name}, {self._options.lighting} lighting", [])
        self._run_with_restarts(partial(self._evaluate, results, *arguments))
        return sum(result["succeeded"] for result in results[: self._options.episodes]) / self._options.episodes

    def _practice(self) -> None:
        options = self._options

        def has_time_for_episode() -> bool:
            return self._compute_practice_minutes() + options.time_limit / 60 <= options.minutes

        if not has_time_for_episode():
            return
        with self._open_operator(options.task, "training", "practice", *self._overrides) as operator:
            while has_time_for_episode():
                end_minutes = (
                    self._compute_practice_minutes() + (options.takeover_after + DEMONSTRATION_TIME_LIMIT_S) / 60
                )
                may_take_over = options.takeovers and end_minutes <= options.minutes / 2
                result = operator.run_episode(
                    seed=FIRST_PRACTICE_SEED + len(self._list_episodes("practice", options.task)),
                    time_limit_s=options.time_limit,
                    takeover_after_s=options.takeover_after if may_take_over else math.inf,
                )
                self._results["practice"].append(vars(result))
                self._save_results()

    def _run_stages(self) -> Iterator[tuple[str, float]]:
        options = self._options
        counts = {options.task: options.demonstrations}
        if options.undemonstrated:
            counts = {task: OTHER_TASK_DEMONSTRATION_COUNT for task in TASKS if task != options.task}
        for task, count in counts.items():
            self._run_with_restarts(partial(self._record_demonstrations, task, count))
        if options.until == "record":
            return
        if not self._results["trained"]:
            wait_until(lambda: is_workspace_unlocked(self._workspace.root))
            run_etude(self._workspace.root, "train", *self._overrides)
            self._results["trained"] = True
            self._save_results()
        if options.until == "train":
            return
        yield "success_before", self._measure_success("version 0", "--version", "0")
        if options.until == "before":
            return
        self._run_with_restarts(self._practice)
        episode_count = len(self._list_episodes("practice", options.task))
        yield "practice_minutes", self._compute_practice_minutes()
        yield "practice_episodes", episode_count
        yield "practice_takeovers", sum(result["taken_over"] for result in self._results["practice"])
        yield "success_after", self._measure_success(f"after {episode_count} episodes")

    def measure(self) -> Measurements:
        """Run the remaining stages, and store each figure before yielding it."""
        for name, value in self._run_stages():
            key = f"{self._options.minutes:g} minutes, {self._options.lighting} lighting"
            self._results["figures"].setdefault(key, {})[name] = value
            self._save_results()
            yield name, value


def main() -> None:
    parser = make_argument_parser(__doc__)
    add_argument = parser.add_argument
    add_argument("--task", choices=TASKS, default="pick-place")
    add_argument("--demonstrations", type=int, default=15)
    add_argument("--undemonstrated", action="store_true", help="demonstrate every other task, and not this one")
    add_argument("--minutes", type=float, default=20, help="of the robot's motion in practice")
    add_argument("--takeovers", action=argparse.BooleanOptionalAction, default=True, help="in the first half")
    add_argument("--takeover-after", type=float, default=8, help="seconds without success before a takeover")
    add_argument("--time-limit", type=float, default=12, help="seconds after which a policy's episode has failed")
    add_argument("--episodes", type=int, default=20, help="of each evaluation")
    add_argument("--lighting", choices=("other", "training", "constant"), default="other", help="of the evaluations")
    add_argument("--size", type=int, nargs=2, default=(160, 120), help="of the cameras, in pixels")
    add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for `etude train` and `practice`")
    add_argument("--until", choices=("record", "train", "before"), help="stop after this stage")
    add_argument("--results", type=Path, default=Path("benchmark-results/koch"))
    options = parser.parse_args()
    if options.episodes < 1:
        parser.error(f"--episodes must be at least 1, but is {options.episodes}")
    demonstration_count = 0 if options.undemonstrated else options.demonstrations
    workspace = Workspace(options.results.resolve() / f"{options.task}-{demonstration_count}")
    if not workspace.rig_config_path.exists():
        width, height = options.size
        initialize_workspace(
            workspace.root,
            "koch-emulated",
            time_limit_s=max(options.time_limit, options.takeover_after + DEMONSTRATION_TIME_LIMIT_S) + 1,
            cameras__side=None,
            cameras__top__width=width,
            cameras__top__height=height,
            cameras__wrist__width=width,
            cameras__wrist__height=height,
        )
    for measurement in KochBenchmark(workspace, options).measure():
        print_measurement(options.json, *measurement)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
