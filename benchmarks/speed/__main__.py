"""Etude (the value) and a baseline on the same workload: median ms, or bytes. Both run on --device."""

import os
import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from benchmarks.speed.etude_workloads import EtudeWorkloads

REPOSITORY_ROOT = Path(__file__).parents[2]
_LIST_MISSING_MODULES_SCRIPT = (
    "import importlib.util, sys; print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"
)
_LEROBOT_INSTALL_HINT = (
    "run `pip install 'lerobot[dataset,remote,transformers-dep]==0.7.*'`, and name that Python: --lerobot-python"
)
_OPENPI_INSTALL_HINT = "run `pip install openpi-client typing-extensions`, and give --openpi-python and --openpi"


@dataclass(frozen=True)
class Baseline:
    """A module that measures another library, and the Python that runs it."""

    python: str
    module: str  # of this package
    required_modules: tuple[str, ...]
    install_hint: str
    source_directory: Path | None = None  # added to PYTHONPATH, for a library that is not installed


@cache  # two rows share a baseline
def _measure_baseline(baseline: Baseline, row: str, *arguments: object) -> float | None:
    environment = dict(os.environ)
    if baseline.source_directory:
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(baseline.source_directory), os.environ.get("PYTHONPATH")])
        )

    def run_python(*command: object) -> str:
        return subprocess.check_output(
            [baseline.python, *map(str, command)], text=True, cwd=REPOSITORY_ROOT, env=environment
        ).strip()

    if missing_modules := run_python("-c", _LIST_MISSING_MODULES_SCRIPT, *baseline.required_modules).split():
        print(
            f"{row} has no baseline: {baseline.python} lacks {', '.join(missing_modules)}; {baseline.install_hint}.",
            file=sys.stderr,
        )
        return None
    return float(run_python("-m", f"{__package__}.{baseline.module}", f"measure_{row}", *arguments).splitlines()[-1])


def measure_row(options: Namespace, row: str, workloads: EtudeWorkloads) -> Measurements:
    """Yield the measurement `row`, with its baseline if that is installed."""
    openpi = Baseline(
        python=options.openpi_python,
        module="openpi_round_trip",
        required_modules=("openpi_client", "openpi"),
        install_hint=_OPENPI_INSTALL_HINT,
        source_directory=options.openpi / "src",
    )
    remote = Baseline(
        options.lerobot_python, "lerobot_remote", ("lerobot", "zenoh", "msgpack", "transformers"), _LEROBOT_INSTALL_HINT
    )
    learner = Baseline(
        options.lerobot_python, "lerobot_learner", ("lerobot", "datasets", "transformers"), _LEROBOT_INSTALL_HINT
    )
    paper = Baseline(sys.executable, "rewind", ("transformers",), "run `pip install transformers`")
    device = options.device
    match row:
        case "round_trip" | "round_trip_tcp":
            value = workloads.measure_round_trip(use_tcp=row.endswith("tcp"))
            baseline = _measure_baseline(openpi, "round_trip")
        case "observation_to_action":
            value = workloads.measure_observation_to_action()
            baseline = _measure_baseline(remote, row, device, workloads.describe_architecture())
        case "sac_update":
            value = workloads.measure_sac_update()
            baseline = _measure_baseline(learner, row, device, workloads.describe_architecture())
        case "sac_update_pixels":
            value = workloads.measure_sac_update_pixels()
            baseline = _measure_baseline(learner, row, device)
        case "reward_step":
            value = workloads.measure_reward_step()
            baseline = _measure_baseline(paper, row, device)
        case _:
            value = workloads.measure_replay_bytes()
            baseline = _measure_baseline(learner, row)
    yield (row, value) if baseline is None else (row, value, baseline)


def _resolve_python(executable: str) -> str:
    """Make a path absolute, since baselines run in another directory.

    Symbolic links are not resolved, since a virtual environment's Python is one.
    """
    return str(Path(executable).absolute()) if os.sep in executable else executable


def main() -> None:
    rows = ["round_trip", "round_trip_tcp", "observation_to_action", "sac_update", "sac_update_pixels"]
    rows += ["reward_step", "replay_bytes"]
    parser = make_argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)} (default: all)")
    parser.add_argument(
        "--lerobot-python", type=_resolve_python, default=sys.executable, help="a Python with LeRobot 0.7"
    )
    parser.add_argument(
        "--openpi-python", type=_resolve_python, default=sys.executable, help="a Python with openpi-client"
    )
    parser.add_argument("--openpi", type=Path, default=Path("openpi"), help="a checkout of openpi, for its server")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--width", type=int, help="of the hidden layers in sac_update and observation_to_action")
    parser.add_argument("--results", type=Path, default=Path("benchmark-results"), help="keeps the encoders")
    options = parser.parse_args()
    if unknown_rows := [row for row in options.rows if row not in rows]:
        parser.error(f"there is no row {unknown_rows[0]}; choose from {', '.join(rows)}")
    options.openpi = options.openpi.resolve()
    workloads = EtudeWorkloads(options.results.resolve() / f"speed-{options.device}", options.device, options.width)
    for row in options.rows or rows:
        for measurement in measure_row(options, row, workloads):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
