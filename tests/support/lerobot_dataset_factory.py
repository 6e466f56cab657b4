"""Writes LeRobot datasets with none of Etude's code."""

import io
import json

import av
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

KOCH_JOINT_NAMES = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
BIMANUAL_JOINT_NAMES = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in KOCH_JOINT_NAMES)
RIG_COMPATIBLE_OPTIONS = {"joint_names": BIMANUAL_JOINT_NAMES, "cameras": ("top", "side", "wrist")}  # koch-emulated
EPISODE_FRAME_COUNT = 20


def compute_joint_values(episode_index, axis_count, lead_frames=0):
    """Return an episode's joint values [frames, axes], `lead_frames` ahead in time."""
    frame_indices = np.arange(EPISODE_FRAME_COUNT)[:, None] + lead_frames
    return 45 + 40 * np.sin(frame_indices / 6 + np.arange(axis_count) + episode_index)


def compute_gray_level(episode_index, frame_index):
    """Return the uniform gray level of a frame, which identifies it."""
    return 10 + 4 * (episode_index * EPISODE_FRAME_COUNT + frame_index)


def _make_images(episode_indices, image_size):
    width, height = image_size
    return [
        np.full((height, width, 3), compute_gray_level(episode_index, frame_index), np.uint8)
        for episode_index in episode_indices
        for frame_index in range(EPISODE_FRAME_COUNT)
    ]


def write_video(path, images, fps=30, codec="libx264", **options):
    """Encode the RGB uint8 `images` to `path`. `options` go to the codec."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(codec, fps, {"threads": "1", "sc_threshold": "0"} | options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def _write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)


def encode_png_cell(image):
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def _make_rows(episode_index, axis_count, transform_values):
    states = transform_values(compute_joint_values(episode_index, axis_count))
    actions = transform_values(compute_joint_values(episode_index, axis_count, lead_frames=1))
    return [
        {"observation.state": state, "action": action, "episode_index": episode_index, "task_index": 0}
        for state, action in zip(states, actions, strict=True)
    ]


def write_dataset(
    root,
    version="v2.1",
    episode_count=2,
    joint_names=KOCH_JOINT_NAMES,
    cameras=("top",),
    image_size=(64, 48),
    fps=30,
    camera_dtype="video",
    transform_values=lambda values: values,
    keyframe_interval=EPISODE_FRAME_COUNT,
    task="pick up the cube",
    robot_type="koch_follower",
):
    """Write a dataset in `root`, and return `root`. Version 3.0 puts all episodes in one table and one video."""
    is_v3 = version == "v3.0"
    camera_keys = [f"observation.images.{camera}" for camera in cameras]
    features = {key: {"dtype": camera_dtype, "shape": [*image_size[::-1], 3]} for key in camera_keys}
    for key in ("observation.state", "action"):
        names = [f"{name}.pos" for name in joint_names]
        features[key] = {"dtype": "float32", "shape": [len(names)], "names": names}
    template = "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_v3 else "{episode_chunk:03d}/e{episode_index:06d}"
    info = {"codebase_version": version, "fps": fps, "features": features, "robot_type": robot_type}
    info |= {"data_path": f"data/{template}.parquet", "video_path": f"videos/{{video_key}}/{template}.mp4"}
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info))

    for episode_indices in [range(episode_count)] if is_v3 else [[index] for index in range(episode_count)]:
        stem = template.format(chunk_index=0, file_index=0, episode_chunk=0, episode_index=episode_indices[0])
        rows = [row for index in episode_indices for row in _make_rows(index, len(joint_names), transform_values)]
        images = _make_images(episode_indices, image_size)
        for key in camera_keys:
            if camera_dtype == "video":
                write_video(root / f"videos/{key}/{stem}.mp4", images, fps, g=str(keyframe_interval))
            else:
                rows = [row | {key: encode_png_cell(image)} for row, image in zip(rows, images, strict=True)]
        _write_table(root / f"data/{stem}.parquet", rows)

    episode_rows = [{"episode_index": index, "length": EPISODE_FRAME_COUNT} for index in range(episode_count)]
    if is_v3:
        for row in episode_rows:
            start_s = row["episode_index"] * EPISODE_FRAME_COUNT / fps
            for prefix in ("data", *(f"videos/{key}" for key in camera_keys)):
                row |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0, f"{prefix}/from_timestamp": start_s}
        _write_table(root / "meta/episodes/chunk-000/file-000.parquet", episode_rows)
        _write_table(root / "meta/tasks.parquet", [{"task_index": 0, "__index_level_0__": task}])
    else:
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in episode_rows))
        (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))
    return root


def edit_info(root, **fields):
    """Set `fields` in info.json, and return its new content."""
    path = root / "meta/info.json"
    info = json.loads(path.read_text()) | fields
    path.write_text(json.dumps(info))
    return info


def edit_rows(root, edit_row):
    """Replace each row by `edit_row(row, frame_index)`, which may return None to delete it."""
    for path in root.glob("data/*/*.parquet"):
        rows = parquet.read_table(path).to_pylist()
        edited = [edit_row(row, index % EPISODE_FRAME_COUNT) for index, row in enumerate(rows)]
        _write_table(path, [row for row in edited if row])


def edit_episode_list(root, edit_row):
    """Replace each row of the episode list by `edit_row(row)`."""
    if (path := root / "meta/episodes.jsonl").exists():
        rows = map(json.loads, path.read_text().splitlines())
        path.write_text("".join(json.dumps(edit_row(row)) + "\n" for row in rows))
    else:
        path = root / "meta/episodes/chunk-000/file-000.parquet"
        _write_table(path, list(map(edit_row, parquet.read_table(path).to_pylist())))


def write_tasks(root, *sentences):
    """Replace the tasks of a dataset of version 2.0 or 2.1."""
    rows = [{"task_index": index, "task": sentence} for index, sentence in enumerate(sentences)]
    (root / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
