"""Measures the CPU time and peak memory of `etude import` and `etude export` as a dataset grows."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tests.support.lerobot_dataset_factory import edit_episode_list, write_dataset, write_video

SIZES = ((1, 20), (20, 100), (200, 100), (20, 1000))  # episodes and frames per episode; the first is the start-up cost
FRAME_SHAPE = (24, 32, 3)


def write_sized_dataset(root: Path, episode_count: int, frame_count: int) -> Path:
    """Write a version 3.0 dataset with every row in one row group and every frame in one video."""
    write_dataset(root, "v3.0", episode_count=1)
    rows = np.arange(episode_count * frame_count)
    values = 45 + 40 * np.sin(np.arange(len(rows) + 1)[:, None] / 17 + np.arange(6))
    columns = {"observation.state": list(values[:-1]), "action": list(values[1:])}
    table = pa.table(columns | {"episode_index": rows // frame_count, "task_index": 0 * rows})
    parquet.write_table(table, next(root.glob("data/*/*")))
    frames = [np.full(FRAME_SHAPE, level, np.uint8) for level in range(256)]
    write_video(next(root.glob("videos/*/*/*")), [frames[row % 256] for row in rows], g="2", preset="ultrafast")
    list_path = next(root.glob("meta/episodes/*/*"))
    (first,) = parquet.read_table(list_path).to_pylist()
    episode_rows = [first | {"episode_index": index, "length": frame_count} for index in range(episode_count)]
    parquet.write_table(pa.Table.from_pylist(episode_rows), list_path)
    start_column = "videos/observation.images.top/from_timestamp"
    edit_episode_list(root, lambda row: row | {start_column: row["episode_index"] * frame_count / 30})
    return root


def measure_command(workspace: Path, *arguments: str) -> dict[str, float]:
    """Run `etude ARGUMENTS`, and return its CPU time in s and its peak resident memory in MB."""
    command = [sys.executable, "-m", "etude", *arguments, "--workspace", str(workspace), "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} ended with wait status {status}")
    return {"cpu_s": round(usage.ru_utime + usage.ru_stime, 2), "peak_mb": round(usage.ru_maxrss / 1024)}


def main() -> None:
    """Print one JSON line for each of `SIZES`."""
    for episode_count, frame_count in SIZES:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            dataset = write_sized_dataset(directory / "dataset", episode_count, frame_count)
            workspace = directory / "workspace"
            results = {
                "import": measure_command(workspace, "import", str(dataset)),
                "export": measure_command(workspace, "export", str(directory / "export")),
                "import_own_export": measure_command(workspace, "import", str(directory / "export")),
            }
        print(json.dumps({"episodes": episode_count, "frames_per_episode": frame_count} | results), flush=True)


if __name__ == "__main__":
    main()
