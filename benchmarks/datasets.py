"""Import and export, compared with LeRobot's own dataset class: values, speed and memory."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude.datasets.import_plan import ImportOptions
from etude.datasets.importer import DatasetImporter
from etude.datasets.lerobot_reader import LeRobotReader
from etude_core.storage.workspace import Workspace
from tests.support.cli_driver import run_etude

CAMERA_KEY = "observation.images.top"
_PEAK_MEMORY_SCRIPT = (
    "import sys; from etude.cli.main import main; main(sys.argv[1:]); "
    "print(open('/proc/self/status').read().split('VmHWM:')[1])"
)


def _run_lerobot(options: Namespace, *arguments: str | Path) -> str:
    script = Path(__file__).parent / "baselines" / "lerobot_datasets.py"
    # Without -P, a script's directory is on the path, and could shadow the `datasets` package that LeRobot imports.
    return subprocess.check_output([options.lerobot_python, "-P", script, *arguments], text=True)


def _read_with_lerobot(options: Namespace, root: Path, temporary_directory: Path) -> tuple[dict[str, Any], Any]:
    lerobot_result = json.loads(
        _run_lerobot(options, "read", root, temporary_directory / "values.npz").splitlines()[-1]
    )
    return lerobot_result, np.load(temporary_directory / "values.npz")


def _compare_with_lerobot(
    prefix: str, workspace: Workspace, lerobot_result: dict[str, Any], values: Any
) -> Measurements:
    episodes = [workspace.episodes.load(summary.episode) for summary in workspace.episodes.list_summaries()]
    states = [tick.inputs.state for episode in episodes for tick in episode.ticks]
    yield f"{prefix}_episodes", len(episodes), lerobot_result["episodes"]
    yield f"{prefix}_frames", len(states), lerobot_result["frames"]
    yield f"{prefix}_state_difference", float(np.abs(states - values["observation.state"]).max())
    yield (
        f"{prefix}_action_difference",
        float(np.abs(np.vstack([episode.sent_actions for episode in episodes]) - values["action"]).max()),
    )
    images = (image for episode in episodes for _, image in episode.iter_images("top"))
    pairs = zip(images, values[CAMERA_KEY].transpose(0, 2, 3, 1), strict=True)
    yield f"{prefix}_worst_frame_mean_pixel_difference", max(np.abs(a.astype(np.int16) - b).mean() for a, b in pairs)


def measure_datasets(options: Namespace, dataset_directory: Path, temporary_directory: Path) -> Measurements:
    """Import the datasets in `dataset_directory`, export one again, and compare both with what LeRobot reads."""
    workspace = Workspace(temporary_directory / "workspace")
    lerobot_result, values = _read_with_lerobot(options, dataset_directory / "one", temporary_directory)
    yield "lerobot_used_torchcodec", float(lerobot_result["decoder"] == "torchcodec")
    start_time = time.perf_counter()
    list(DatasetImporter(workspace, LeRobotReader(dataset_directory / "one"), ImportOptions()).import_episodes())
    yield (
        "import_frames_per_s",
        lerobot_result["frames"] / (time.perf_counter() - start_time),
        lerobot_result["frames"] / lerobot_result["seconds"],
    )
    start_time = time.perf_counter()
    reader = LeRobotReader(dataset_directory / "one")
    frame_count = sum(
        1
        for entry in reader.entries
        for _ in reader.open_frame_source(entry, reader.read_rows(entry), CAMERA_KEY).iter_frames()
    )
    yield (
        "rgb_frames_per_s",
        frame_count / (time.perf_counter() - start_time),
        lerobot_result["frames"] / lerobot_result["seconds"],
    )
    yield from _compare_with_lerobot("import", workspace, lerobot_result, values)

    run_etude(workspace.root, "export", str(temporary_directory / "export"))
    yield from _compare_with_lerobot(
        "export", workspace, *_read_with_lerobot(options, temporary_directory / "export", temporary_directory)
    )

    for name in ("one", "ten"):
        command = [
            sys.executable,
            "-c",
            _PEAK_MEMORY_SCRIPT,
            "import",
            str(dataset_directory / name),
            "--workspace",
            str(temporary_directory / name),
            "--json",
        ]
        output = subprocess.check_output(command, text=True).rpartition("}")[2]
        yield f"import_peak_mb_{name}", int(output.split()[0]) / 1000


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("video", type=Path, help="a camera video for LeRobot to write its dataset from")
    parser.add_argument("--lerobot-python", default="python", help="a Python with lerobot[dataset] 0.7")
    parser.add_argument("--results", type=Path, default=Path("benchmark-results"), help="keeps the datasets")
    options = parser.parse_args()
    dataset_directory = options.results / "datasets"
    if not (dataset_directory / "ten").exists():
        shutil.rmtree(dataset_directory, ignore_errors=True)
        _run_lerobot(options, "write", dataset_directory / "one", options.video)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for measurement in measure_datasets(options, dataset_directory, Path(temporary_directory)):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
