"""Runs the demo's stages for a benchmark, and stores each measurement as soon as it is made."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.common.memory import track_peak_memory
from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.stages import start_simulation
from etude.ui.state import UiState, compute_success_rate
from etude_core.schema.episode_records import Disturbance
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace


def expose_benchmarks_to_services() -> None:
    """Add the repository's root to `PYTHONPATH`, so that the robot process can import `benchmarks.environments`."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def add_run_flags(parser: argparse.ArgumentParser, default_results: str) -> None:
    """Add the flags that every benchmark of learning from demonstrations has."""
    parser.add_argument("--episodes", type=int, default=25, help="of each evaluation (default: %(default)s)")
    parser.add_argument("--reward", choices=("rewind", "value", "both", "sparse"), default="rewind")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `etude demo`")
    parser.add_argument("--results", type=Path, default=Path(default_results), help="holds the workspaces")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--no-robustness", action="store_true", help="skip the evaluations under disturbances")


class _RunRecord:
    """The measurements of one run in a JSON file, by its number of practice steps."""

    def __init__(self, path: Path, step_count: int) -> None:
        self._path = path
        self._values_by_steps = json.loads(path.read_text()) if path.exists() else {}
        # The time and memory of a longer run include those of the shorter one that it continues.
        shorter_step_counts = [int(key) for key in self._values_by_steps if int(key) < step_count]
        previous = self._values_by_steps[str(max(shorter_step_counts))] if shorter_step_counts else {}
        costs = {name: previous.get(name, 0.0) for name in ("seconds", "peak_gb")}
        self.values: dict[str, float] = self._values_by_steps.setdefault(str(step_count), costs)

    def store_value(self, name: str, value: float | None) -> None:
        self.values[name] = value or 0.0
        write_atomically(self._path, json.dumps(self._values_by_steps, indent=1).encode())


def measure_run(
    options: DemoOptions, config: DemoConfig, workspace: Workspace, disturbances: Sequence[Disturbance]
) -> dict[str, float]:
    """Run or resume `options` in new service processes, and return its measurements by name.

    They are also stored in `benchmark.json` in the run's directory. `seconds` and `peak_gb` cover the start of the
    services up to the end of the evaluation after practice, over every invocation that worked on the run. A run that
    finds its demonstrations and models in the workspace does not include their time.
    """
    start_time = time.monotonic()
    with (
        contextlib.redirect_stdout(sys.stderr),
        track_peak_memory(psutil.Process()) as peak_memory,
        start_simulation(config, workspace, options.device, UiState(options.run_name), as_json=False) as stages,
    ):
        run_directory = workspace.get_run_directory(stages.plan_run(options).run_name)
        record = _RunRecord(run_directory / "benchmark.json", options.steps)
        missing_disturbances = [name for name in disturbances if name not in record.values]
        is_finished = "success_after" in record.values
        if is_finished and not missing_disturbances:
            return record.values
        step_count = sum(episode.step_count for episode in stages.list_practice_episodes(options))
        if step_count > options.steps:
            sys.exit(f"{run_directory} has {step_count} practice steps; it cannot be measured at {options.steps}.")

        @contextlib.contextmanager
        def record_costs() -> Iterator[None]:
            try:
                yield
            finally:
                if not is_finished:
                    elapsed_s = time.monotonic() - start_time - stages.download_time_s
                    record.store_value("seconds", record.values["seconds"] + elapsed_s)
                    record.store_value("peak_gb", max(record.values["peak_gb"], peak_memory.resident_gb))

        with record_costs():
            pretrain_request = stages.pretrain_policy(options)
            record.store_value("success_before", compute_success_rate(stages.evaluate_policy(options, "before", 0)))
            practice_episodes = stages.run_online_training(options, pretrain_request)
            record.store_value("success_during", compute_success_rate(practice_episodes))
            record.store_value("motion_minutes", sum(episode.duration_s for episode in practice_episodes) / 60)
            final_episodes = stages.evaluate_policy(options, "after", options.steps)
            record.store_value("success_after", compute_success_rate(final_episodes))
        for disturbance in missing_disturbances:
            episodes = stages.evaluate_policy(options, "after", options.steps, disturbance)
            record.store_value(disturbance, compute_success_rate(episodes))
        return record.values
