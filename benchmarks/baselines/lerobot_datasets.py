"""LeRobot's own dataset classes. `benchmarks.datasets` runs this file with a Python that has LeRobot."""

import itertools
import json
import sys
import time
from pathlib import Path

import av
import numpy as np
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.import_utils import get_safe_default_video_backend

CAMERA_KEY = "observation.images.top"
EPISODE_COUNT = 3
FRAMES_PER_EPISODE = 160


def write_datasets(root: Path, video: Path) -> None:
    """Write a dataset of the frames of `video` with LeRobot's default encoding, and a sibling ten times as large."""
    with av.open(str(video)) as container:
        decoded = itertools.islice(container.decode(video=0), EPISODE_COUNT * FRAMES_PER_EPISODE)
        images = [frame.to_ndarray(format="rgb24") for frame in decoded]
    joints = {"dtype": "float32", "shape": (6,), "names": [f"joint_{index}.pos" for index in range(6)]}
    camera = {"dtype": "video", "shape": images[0].shape, "names": ["height", "width", "channels"]}
    features = {"observation.state": joints, "action": joints, CAMERA_KEY: camera}
    options = {"streaming_encoding": True, "encoder_drop_on_full": False}
    dataset = LeRobotDataset.create("local/one", 30, features=features, root=root, **options)
    for index, image in zip(range(EPISODE_COUNT * FRAMES_PER_EPISODE), itertools.cycle(images)):
        state, action = (np.float32(50 * np.sin(step / 40 + np.arange(6))) for step in (index, index + 2))
        dataset.add_frame({"observation.state": state, "action": action, CAMERA_KEY: image, "task": "pick up the cube"})
        if (index + 1) % FRAMES_PER_EPISODE == 0:
            dataset.save_episode()
    dataset.finalize()
    aggregate_datasets(["local/one"] * 10, "local/ten", [root] * 10, root.with_name("ten"))


def read_dataset(root: Path, output_path: Path) -> None:
    """Time reading every frame in order, which is LeRobot's fastest access, and save the values to `output_path`."""
    LeRobotDataset("local/read", root, return_uint8=True)[0]  # warm-up, which loads its libraries
    start_time = time.perf_counter()
    dataset = LeRobotDataset("local/read", root, return_uint8=True)
    items = [dataset[index] for index in range(len(dataset))]
    duration_s = time.perf_counter() - start_time
    np.savez(
        output_path,
        allow_pickle=False,
        **{key: np.array([np.asarray(item[key]) for item in items]) for key in items[0]},
    )
    counts = {"episodes": dataset.num_episodes, "frames": dataset.num_frames}
    print(json.dumps(counts | {"seconds": duration_s, "decoder": get_safe_default_video_backend()}))


if __name__ == "__main__":
    {"write": write_datasets, "read": read_dataset}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
