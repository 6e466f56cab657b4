"""How `etude import` reads outcomes, drivers, timestamps, tasks, robot types and other spellings."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from etude.datasets.lerobot_metadata import DatasetFeature
from etude.datasets.parquet_io import EpisodeTable
from etude.datasets.robot_types import get_robot_family
from tests.console.dataset_checks import capture_import_error, compute_mean_gray_levels, load_episodes
from tests.support.in_process_cli import etude
from tests.support.lerobot_dataset_factory import (
    BIMANUAL_JOINT_NAMES,
    EPISODE_FRAME_COUNT,
    RIG_COMPATIBLE_OPTIONS,
    compute_gray_level,
    edit_episode_list,
    edit_info,
    edit_rows,
    encode_png_cell,
    write_dataset,
    write_tasks,
)

LAST_FRAME = EPISODE_FRAME_COUNT - 1
VIDEO_PREFIX = "videos/observation.images.top"


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "dataset")


def import_dataset(workspace, dataset, *arguments):
    """Return the import's notes as one string, and the workspace's summaries."""
    notes = " ".join(etude(workspace, "import", dataset, *arguments)["notes"])
    return notes, [episode.summary for episode in load_episodes(workspace)]


def omit_keys(row, *suffixes):
    return {key: value for key, value in row.items() if not key.endswith(suffixes)}


@pytest.mark.parametrize(
    ("column", "compute_value", "expected_outcome", "expected_note"),
    [
        ("is_episode_successful", lambda episode, frame: episode == 0, "failure", "is_episode_successful"),
        ("success", lambda episode, frame: [episode == 0 and frame == 5], "failure", "from success"),
        ("is_success", lambda episode, frame: True if episode == 0 else None, "unlabelled", "No clear outcome"),
        ("next.reward", lambda episode, frame: 10.0 * (episode == 0 and frame == LAST_FRAME), "failure", "sparse"),
        ("reward", lambda episode, frame: (1 - 2 * episode) * (frame == LAST_FRAME), "failure", "sparse"),
        ("next.reward", lambda episode, frame: float(frame == (5 if episode else LAST_FRAME)), "unlabelled", "sparse"),
        ("next.reward", lambda episode, frame: 0.0, "success", "success is assumed"),
        ("next.reward", lambda episode, frame: frame / LAST_FRAME * (episode == 0), "success", "success is assumed"),
    ],
)
def test_outcome_is_read_from_a_column(workspace, dataset, column, compute_value, expected_outcome, expected_note):
    edit_rows(dataset, lambda row, frame: row | {column: compute_value(row["episode_index"], frame)})
    notes, summaries = import_dataset(workspace, dataset)
    assert [summary.outcome for summary in summaries] == ["success", expected_outcome]
    assert expected_note in notes


def test_outcome_is_read_from_the_episode_list_and_must_agree_with_the_rows(workspace, dataset):
    edit_episode_list(dataset, lambda row: row | {"episode_success": ["success", "failure"][row["episode_index"]]})
    assert [summary.outcome for summary in import_dataset(workspace, dataset)[1]] == ["success", "failure"]
    edit_rows(dataset, lambda row, frame: row | {"next.success": True})
    assert "Episode 1 has conflicting outcomes" in capture_import_error(workspace, dataset)


def test_discarded_episode_is_left_out_and_needs_no_files(workspace, dataset):
    edit_info(dataset, discarded_episode_indices=[0])
    (dataset / "data/000/e000000.parquet").unlink()
    notes, summaries = import_dataset(workspace, dataset)
    assert len(summaries) == 1
    assert "discarded in info.json, so left out: episode 0" in notes


def test_rollout_needs_a_label_and_credits_only_interventions(workspace, dataset):
    edit_rows(dataset, lambda row, frame: row | {"intervention": row["episode_index"] == 1 and frame < 4})
    assert "--label" in capture_import_error(workspace, dataset)
    _, summaries = import_dataset(workspace, dataset, "--label", "unlabelled")
    assert [(summary.outcome, summary.operator_steps) for summary in summaries] == [
        ("unlabelled", 0),
        ("unlabelled", 4),
    ]


def test_rollout_is_recognized_by_its_name(tmp_path, workspace):
    dataset = write_dataset(tmp_path / "eval_cubes", episode_count=1)
    assert "the dataset's name" in capture_import_error(workspace, dataset)
    assert import_dataset(workspace, dataset, "--label", "failure")[1][0].operator_steps == 0


@pytest.mark.parametrize(("version", "has_end_times"), [("v2.1", False), ("v3.0", True), ("v3.0", False)])
@pytest.mark.parametrize(
    ("kept_frames", "fps"),
    [(range(6, 17), 30), ([0, 1, 2, 3, 12, 13, 19], 30), (range(0, 20, 3), 10), (range(12), 30)],
    ids=["trimmed", "cut", "faster-video", "surplus-frames"],
)
def test_rows_get_the_frames_at_their_timestamps(tmp_path, workspace, version, has_end_times, kept_frames, fps):
    dataset = write_dataset(tmp_path / "dataset", version)
    edit_rows(dataset, lambda row, frame: row | {"timestamp": frame / 30} if frame in kept_frames else None)
    edit_info(dataset, fps=fps)
    end_times = [{f"{VIDEO_PREFIX}/to_timestamp": (index + 1) * EPISODE_FRAME_COUNT / 30} for index in range(2)]
    edit_episode_list(dataset, lambda row: row | {"length": len(kept_frames)})
    if has_end_times:
        edit_episode_list(dataset, lambda row: row | end_times[row["episode_index"]])
    assert import_dataset(workspace, dataset)[1]
    for index, episode in enumerate(load_episodes(workspace)):
        expected_levels = compute_gray_level(index, np.array(kept_frames))
        np.testing.assert_allclose(compute_mean_gray_levels(episode, "top"), expected_levels, atol=3.5)


def test_wall_clock_timestamps_are_ignored_only_if_each_row_has_a_frame(workspace, dataset):
    edit_rows(dataset, lambda row, frame: row | {"timestamp": 1.08 * frame / 30})
    import_dataset(workspace, dataset)
    levels = compute_mean_gray_levels(load_episodes(workspace)[0], "top")
    np.testing.assert_allclose(levels, compute_gray_level(0, np.arange(EPISODE_FRAME_COUNT)), atol=2.5)
    for row_count, expected_text in [(19, "no frame at timestamp"), (12, "ambiguous")]:
        edit_rows(
            dataset, lambda row, frame, n=row_count: row | {"timestamp": 1.12 * frame / 30} if frame < n else None
        )
        edit_episode_list(dataset, lambda row, n=row_count: row | {"length": n})
        assert expected_text in capture_import_error(workspace, dataset)


def test_overlapping_video_segments_are_rejected(tmp_path, workspace):
    dataset = write_dataset(tmp_path / "dataset", "v3.0")
    edit_episode_list(dataset, lambda row: row | {f"{VIDEO_PREFIX}/from_timestamp": 0.2 * row["episode_index"]})
    assert "overlap: episodes 0 and 1" in capture_import_error(workspace, dataset)


def test_tasks_of_the_rows_are_joined_in_order(workspace, dataset):
    write_tasks(dataset, "close the drawer", "Open the drawer.")
    edit_rows(dataset, lambda row, frame: row | {"task_index": int(frame < 10)})
    assert import_dataset(workspace, dataset)[1][0].start.instruction.text == "Open the drawer, then close the drawer"


def test_listed_task_is_used_only_if_it_is_unique(workspace, dataset):
    edit_rows(dataset, lambda row, frame: omit_keys(row, "task_index"))
    edit_episode_list(dataset, lambda row: row | {"tasks": ["open it", "close it"]})
    assert "needs --instruction, since it lists 2 tasks" in capture_import_error(workspace, dataset)
    edit_episode_list(dataset, lambda row: row | {"tasks": ["open it"]})
    assert import_dataset(workspace, dataset)[1][0].start.instruction.text == "open it"


def test_episode_without_a_sentence_is_left_out_until_given_one(workspace, dataset):
    write_tasks(dataset, "拿起杯子", "")
    edit_rows(dataset, lambda row, frame: row | {"task_index": row["episode_index"]})
    notes, _ = import_dataset(workspace, dataset)
    assert "left out: episode 1" in notes
    assert "reads only English" in notes
    _, summaries = import_dataset(workspace, dataset, "--default-instruction", "wipe it")
    assert [summary.start.instruction.text for summary in summaries] == ["拿起杯子", "wipe it"]


def test_other_robot_type_is_rejected_unless_overridden(tmp_path, workspace):
    etude(workspace, "init", "koch-emulated")
    dataset = write_dataset(
        tmp_path / "dataset", episode_count=1, robot_type="bi_so_follower", **RIG_COMPATIBLE_OPTIONS
    )
    message = capture_import_error(workspace, dataset)
    assert all(text in message for text in ("bi_so_follower", "koch", "--reward-only"))
    assert not (workspace / "calibration/home.json").exists()
    assert etude(workspace, "import", dataset, "--same-robot", "--dry-run")["episodes"] == 1
    edit_info(dataset, robot_type="my_arm")
    assert "my_arm, which is assumed" in " ".join(etude(workspace, "import", dataset, "--dry-run")["notes"])


def test_robot_families_cover_the_spellings_of_a_type():
    assert {get_robot_family(name) for name in ("so100", "SO-101", "so_follower", "bi_so100_follower")} == {"so"}
    assert {get_robot_family(name) for name in ("koch", "koch_bimanual", "Koch v1.1")} == {"koch"}
    assert {get_robot_family(name) for name in ("unknown", "plugin", "our5", "also100")} == {None}


@pytest.mark.parametrize("names", [[["a", "b"]], {"b": 1, "a": 0}, {"motors": ["a", "b"]}, {"x": ["a"], "y": ["b"]}])
def test_axis_names_are_read_in_every_form(names):
    assert DatasetFeature("float32", (2,), names).axis_names == ("a", "b")


def test_openpi_columns_and_other_joint_spellings_are_mapped(tmp_path, workspace):
    etude(workspace, "init", "koch-emulated")
    dataset = write_dataset(tmp_path / "dataset", episode_count=1, **RIG_COMPATIBLE_OPTIONS)
    renamed = {"observation.state": "state", "action": "actions"}
    edit_rows(dataset, lambda row, frame: {renamed.get(key, key): value for key, value in row.items()})
    features = {renamed.get(key, key): value for key, value in edit_info(dataset)["features"].items()}
    features["state"]["names"] = [name.replace("_", "/", 1) + "_joint.position" for name in BIMANUAL_JOINT_NAMES]
    edit_info(dataset, features=features)
    assert "actions is read as action" in " ".join(etude(workspace, "import", dataset, "--dry-run")["notes"])
    edit_info(dataset, features=omit_keys(features, "actions"))
    assert "it has no action column" in capture_import_error(workspace, dataset)


def test_depth_features_are_left_out(workspace, dataset):
    cell = encode_png_cell(np.full((48, 64), 900, np.uint16))
    edit_rows(dataset, lambda row, frame: row | {"range": cell})
    features = edit_info(dataset)["features"] | {"range": {"dtype": "image", "shape": [48, 64, 1]}}
    features["far"] = {"dtype": "video", "shape": [48, 64, 3], "video_info": {"video.is_depth_map": True}}
    edit_info(dataset, features=features)
    notes, _ = import_dataset(workspace, dataset)
    assert notes.count("holds depth maps") == 2
    assert [camera.name for camera in load_episodes(workspace)[0].header.spec.cameras] == ["top"]


@pytest.mark.parametrize(
    "edit_row",
    [lambda row: row | {"data/file_index": 7}, lambda row: omit_keys(row, "chunk_index", "file_index", "timestamp")],
    ids=["absent-table", "no-file-columns"],
)
def test_episodes_are_located_without_their_listed_files(tmp_path, workspace, edit_row):
    edit_episode_list(dataset := write_dataset(tmp_path / "dataset", "v3.0"), edit_row)
    import_dataset(workspace, dataset)
    levels = compute_mean_gray_levels(load_episodes(workspace)[1], "top")
    np.testing.assert_allclose(levels, compute_gray_level(1, np.arange(EPISODE_FRAME_COUNT)), atol=2.5)


def test_path_template_may_use_either_versions_fields(workspace, dataset):
    edit_info(dataset, data_path="data/{chunk_index:03d}/e{episode_index:06d}.parquet")
    assert etude(workspace, "import", dataset)["episodes"] == 2


@pytest.mark.parametrize("pattern", ["data/*/e000001.parquet", "videos/*/*/e000001.mp4", "meta/episodes.jsonl"])
def test_lfs_pointer_is_named(workspace, dataset, pattern):
    next(dataset.glob(pattern)).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in capture_import_error(workspace, dataset)


def test_lance_storage_is_named(workspace, dataset):
    edit_info(dataset, storage_format="lance")
    assert "Lance" in capture_import_error(workspace, dataset)


def test_table_yields_episodes_in_any_order_across_row_groups(tmp_path):
    episode_indices = np.array([0] * 7 + [1] * 9 + [0] * 2 + [2] * 5)
    table = pa.table({"episode_index": episode_indices, "row": np.arange(len(episode_indices))})
    parquet.write_table(table, tmp_path / "table.parquet", row_group_size=6)
    episode_table = EpisodeTable(tmp_path / "table.parquet")
    for index in (2, 0, 1, 1, 2):
        batches = episode_table.iter_batches(index, ["row"], batch_size=4)
        assert [row for batch in batches for row in batch["row"].to_pylist()] == list(
            np.flatnonzero(episode_indices == index)
        )
