"""Import, export and scoring sources of LeRobot datasets."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from pyarrow import parquet

from etude.datasets.exporter import export_dataset
from etude.datasets.import_plan import ImportOptions
from etude.datasets.importer import DatasetImporter
from etude.datasets.lerobot_reader import LeRobotReader
from etude.datasets.score_sources import get_label_warning, make_video_source
from etude_core.errors import EtudeError
from etude_core.storage.video import read_video
from etude_core.storage.workspace import Workspace
from etude_learner.data.trajectory import Trajectory
from etude_robot.factory import load_robot_spec
from tests.console.dataset_checks import capture_import_error, compute_mean_gray_levels, load_episodes
from tests.support.factories import INSTRUCTION, make_start_command, write_episode
from tests.support.in_process_cli import etude
from tests.support.lerobot_dataset_factory import (
    BIMANUAL_JOINT_NAMES,
    EPISODE_FRAME_COUNT,
    KOCH_JOINT_NAMES,
    RIG_COMPATIBLE_OPTIONS,
    compute_gray_level,
    compute_joint_values,
    write_dataset,
    write_video,
)

EXTERNAL_DATASETS = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture
def rig_root(tmp_path):
    etude(tmp_path / "rig", "init", "koch-emulated")
    return tmp_path / "rig"


@pytest.mark.parametrize(
    "dataset_options",
    [
        {"version": "v2.0"},
        {"version": "v2.1", "camera_dtype": "image"},
        {"version": "v3.0"},
        {"version": "v3.0", "keyframe_interval": 7},  # the second episode begins between two keyframes
        {"version": "v3.0", "camera_dtype": "image"},
    ],
)
def test_import_preserves_every_frame_and_value(tmp_path, dataset_options):
    result = etude(tmp_path / "workspace", "import", write_dataset(tmp_path / "dataset", **dataset_options))
    assert (result["episodes"], result["frames"]) == (2, 2 * EPISODE_FRAME_COUNT)
    for index, episode in enumerate(load_episodes(tmp_path / "workspace")):
        assert (episode.summary.start.instruction.text, episode.summary.outcome) == ("pick up the cube", "success")
        np.testing.assert_allclose([tick.inputs.state for tick in episode.ticks], compute_joint_values(index, 6))
        np.testing.assert_allclose(episode.sent_actions, compute_joint_values(index, 6, lead_frames=1))
        np.testing.assert_allclose(
            compute_mean_gray_levels(episode, "top"),
            compute_gray_level(index, np.arange(EPISODE_FRAME_COUNT)),
            atol=2.5,
        )
        assert Trajectory.from_episode(episode).success


def test_reimport_skips_duplicates_across_format_versions(tmp_path):
    etude(tmp_path / "workspace", "import", write_dataset(tmp_path / "old"))
    assert etude(tmp_path / "workspace", "import", tmp_path / "old")["episodes"] == 0
    result = etude(tmp_path / "workspace", "import", write_dataset(tmp_path / "grown", "v3.0", episode_count=3))
    assert (result["episodes"], result["known"], len(load_episodes(tmp_path / "workspace"))) == (1, 2, 3)


def test_import_is_atomic_and_removes_the_files_of_an_interrupted_import(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    dataset = write_dataset(tmp_path / "dataset")
    interrupted_import = DatasetImporter(workspace, LeRobotReader(dataset), ImportOptions()).import_episodes()
    assert (next(interrupted_import), next(interrupted_import), workspace.episodes.list_summaries()) == (1, 2, [])
    assert etude(workspace.root, "import", dataset)["episodes"] == 2
    assert len(list(workspace.root.glob("episodes/**/journal.bin"))) == 2


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: -min(150, path.stat().st_size // 2)])


def make_text_replacer(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "corrupt_file", "expected_text"),
    [
        ("videos/*/000/e000001.mp4", truncate_file, "e000001.mp4 is truncated"),
        ("videos/*/000/e000001.mp4", lambda path: path.write_text("text"), "not a video"),
        ("videos/*/000/e000001.mp4", Path.unlink, "0 table(s) and 1 video(s): videos/"),
        ("data/000/e000001.parquet", Path.unlink, "1 table(s) and 0 video(s): data/000/e000001.parquet"),
        ("data/000/e000001.parquet", truncate_file, "e000001.parquet is truncated"),
        (
            "meta/info.json",
            make_text_replacer("[6]", "[7]"),
            "6 values in each observation.state, and info.json says 7",
        ),
        ("meta/info.json", make_text_replacer("v2.1", "v1.6"), "version v1.6"),
        ("meta/info.json", make_text_replacer('"data/', '"../'), "outside the dataset"),
        ("meta/info.json", Path.unlink, "info.json is missing"),
        ("meta/episodes.jsonl", make_text_replacer("20", "21"), "has 20 rows, and the list of episodes says 21"),
        ("meta/tasks.jsonl", make_text_replacer("pick up the cube", ""), "needs --instruction"),
    ],
)
def test_corrupt_dataset_is_rejected_with_its_cause(tmp_path, pattern, corrupt_file, expected_text):
    corrupt_file(next(write_dataset(tmp_path / "dataset").glob(pattern)))
    assert expected_text in capture_import_error(tmp_path / "workspace", tmp_path / "dataset")


def test_metadata_with_bom_and_crlf_is_read(tmp_path):
    for path in write_dataset(tmp_path / "dataset").glob("meta/*"):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert etude(tmp_path / "workspace", "import", tmp_path / "dataset")["episodes"] == 2


def test_joints_cameras_and_rate_are_mapped_to_the_rig(tmp_path, rig_root):
    names = [name.upper() for name in reversed(BIMANUAL_JOINT_NAMES)]
    dataset = write_dataset(
        tmp_path / "dataset", episode_count=1, joint_names=names, cameras=("Top", "front", "wrist", "rear"), fps=60
    )
    notes = " ".join(etude(rig_root, "import", dataset, "--camera", "side=front")["notes"])
    assert all(fact in notes for fact in ("rear is left out", "front becomes side", "resampled to 30 Hz"))
    (episode,) = load_episodes(rig_root)
    assert episode.header.spec == load_robot_spec(Workspace(rig_root))
    np.testing.assert_allclose(episode.sent_actions, compute_joint_values(0, 12, lead_frames=1)[::2, ::-1])
    np.testing.assert_allclose(
        compute_mean_gray_levels(episode, "side"), compute_gray_level(0, np.arange(0, EPISODE_FRAME_COUNT, 2)), atol=3.9
    )
    assert Workspace(rig_root).calibration_store.read_pose("home", BIMANUAL_JOINT_NAMES) == tuple(
        episode.sent_actions[0]
    )
    assert next(episode.iter_images("top"))[1].shape == (240, 320, 3)


def test_degrees_within_the_rigs_range_are_converted(tmp_path, rig_root):
    step = 360 / 4095
    dataset = write_dataset(
        tmp_path / "dataset",
        **RIG_COMPATIBLE_OPTIONS,
        episode_count=1,
        transform_values=lambda values: values // 2 // step * step,
    )
    assert "degrees are converted" in " ".join(etude(rig_root, "import", dataset)["notes"])
    sent = load_episodes(rig_root)[0].sent_actions
    given = compute_joint_values(0, 12, lead_frames=1) // 2
    np.testing.assert_allclose(sent[:, 0], given[:, 0] / 1.8, atol=0.1)  # the pan's 200 units span a turn
    np.testing.assert_allclose(sent[:, 5], given[:, 5], atol=0.1)  # a gripper is always 0 to 100


@pytest.mark.parametrize(
    ("dataset_options", "expected_text"),
    [
        ({"joint_names": KOCH_JOINT_NAMES}, "its action has 6 values and the robot's has 12"),
        ({"joint_names": [f"motor_{index}" for index in range(12)]}, "has no left_shoulder_pan"),
        ({"transform_values": lambda values: values * 40}, "units differ"),
        ({"transform_values": np.radians}, "radians"),
        ({"cameras": ("top", "front")}, "no camera side, only top, front"),
        ({"image_size": (48, 48)}, "another aspect ratio"),
    ],
)
def test_rig_mismatch_is_named_and_allows_a_reward_only_import(tmp_path, rig_root, dataset_options, expected_text):
    dataset = write_dataset(tmp_path / "dataset", **RIG_COMPATIBLE_OPTIONS | dataset_options, episode_count=1)
    assert expected_text in capture_import_error(rig_root, dataset)
    assert etude(rig_root, "import", dataset, "--reward-only")["episodes"] == 1
    assert not Workspace(rig_root).is_own_robot_episode(load_episodes(rig_root)[0].summary)


def test_so101_normalized_units_are_not_read_as_degrees(tmp_path):
    etude(tmp_path / "workspace", "init", "so101")
    dataset = write_dataset(tmp_path / "dataset", robot_type="so101_follower")
    assert "use_degrees = false" in capture_import_error(tmp_path / "workspace", dataset)


def test_dataset_can_be_reimported_after_a_rig_is_added(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    dataset = write_dataset(tmp_path / "dataset", **RIG_COMPATIBLE_OPTIONS, episode_count=1)
    etude(workspace.root, "import", dataset)
    assert "6 values" in capture_import_error(workspace.root, write_dataset(tmp_path / "one-arm"))
    etude(workspace.root, "init", "koch-emulated")
    etude(workspace.root, "import", dataset)
    assert [*map(workspace.is_own_robot_episode, workspace.episodes.list_summaries())] == [True]


def test_export_round_trips_rewards_outcomes_and_interventions(tmp_path):
    store = Workspace(tmp_path / "workspace").episodes
    actions = [0.5, 1.0, -0.25, 0.75, 0.5]
    originals = [
        write_episode(store, "a", actions, operator_steps=(2, 3)),
        write_episode(store, "b", actions[:4], "failure", "time_limit"),
    ]
    write_episode(store, "c", actions, "discarded")
    assert etude(tmp_path / "workspace", "export", tmp_path / "out", "--failures")["frames"] == 9
    first, second = (parquet.read_table(path).to_pydict() for path in sorted(tmp_path.glob("out/data/*/*")))
    assert (first["action"], first["next.reward"]) == (actions, [0, 0, 0, 0, 1])
    assert (first["intervention"], first["next.success"]) == ([0, 0, 1, 1, 0], [0, 0, 0, 0, 1])
    assert (second["next.truncated"], second["next.reward"], second["index"]) == ([0, 0, 0, 1], [0] * 4, [5, 6, 7, 8])
    assert [len(list(read_video(path))) for path in sorted(tmp_path.glob("out/videos/*/*/*"))] == [5, 4]

    etude(tmp_path / "back", "import", tmp_path / "out")
    for before, after in zip(originals, load_episodes(tmp_path / "back"), strict=True):
        assert (after.header.spec, after.summary.outcome) == (before.header.spec, before.summary.outcome)
        np.testing.assert_array_equal(after.sent_actions, before.sent_actions)
    assert load_episodes(tmp_path / "back")[0].summary.operator_steps == 2
    assert load_episodes(tmp_path / "back")[1].summary.operator_steps == 0


def test_export_is_atomic_and_overwrites_nothing(tmp_path):
    store = Workspace(tmp_path / "workspace").episodes
    write_episode(store, "a", [0.5] * 5, start_command=make_start_command("demonstration"))
    write_episode(store, "b", [0.5] * 5)
    with pytest.raises(EtudeError, match="exists already"):
        etude(tmp_path / "workspace", "export", tmp_path / "workspace")

    def score_episode(episode):
        if episode.summary.episode == "b":
            assert list(tmp_path.glob(".out.*.partial/**/*.mp4"))  # episode "a" is already staged
            raise EtudeError("Scoring failed.")
        return np.zeros(len(episode.observed_ticks))

    with pytest.raises(EtudeError, match="Scoring failed"):
        export_dataset(Workspace(tmp_path / "workspace"), ["a", "b"], tmp_path / "out", None, score_episode)
    assert [path.name for path in tmp_path.iterdir()] == ["workspace"]
    assert etude(tmp_path / "workspace", "export", tmp_path / "out", "--only", "demonstration")["episodes"] == 1


def test_video_source_samples_from_first_frame_to_last(tmp_path):
    write_video(path := tmp_path / "video.mp4", [np.full((48, 64, 3), 2 * i, np.uint8) for i in range(100)], fps=25)
    staging = Workspace(tmp_path / "workspace")
    (episode,) = map(staging.episodes.load, make_video_source(path, INSTRUCTION).iter_episodes(staging))
    assert (len(episode.observed_ticks), episode.summary.duration_s) == (64, 4)
    np.testing.assert_allclose(compute_mean_gray_levels(episode, "video"), np.linspace(0, 198, 64), atol=4)
    truncate_file(path)
    with pytest.raises(EtudeError, match="truncated"):
        make_video_source(path, INSTRUCTION)


def test_label_that_contradicts_the_progress_gets_a_warning():
    assert get_label_warning("success", np.array([0, 0.9, 0.1])) == "labelled success but looks failed"
    assert get_label_warning("failure", np.array([0, 0.9])) == "labelled failure but looks finished"
    assert get_label_warning("success", np.array([0, 0.9])) is None


@pytest.mark.e2e
def test_import_downloads_a_dataset_by_its_hub_name(tmp_path):
    root = write_dataset(tmp_path / "dataset", "v3.0")
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    request_paths = []

    class HubHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            body = json.dumps(
                {"id": "me/cubes", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
            if "/tree/" in path:
                tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "b" * 40} for name in files]
                body = json.dumps(tree).encode()
            if "/resolve/" in path:
                body = files[path.split("/", 6)[6]]
            has_revision = "v3.0" not in path
            request_paths.append(path)
            self.send_response(200 if "me/cubes" in path and has_revision else 404)
            if not has_revision:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        hub_variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        hub_variables["HF_HUB_ETAG_TIMEOUT"] = "1500000000"  # as mirrors advise; it overflows unless it is capped
        environment = os.environ | hub_variables | {"HF_HUB_OFFLINE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "etude", "import", "--workspace", "workspace"]
        valid, misspelled = (
            subprocess.run([*command, name], cwd=tmp_path, env=environment, capture_output=True, text=True)
            for name in ("me/cubes", "me/typo")
        )
        hub.shutdown()
    assert "Imported 2 episodes" in valid.stdout, valid.stderr
    assert "/api/datasets/me/cubes/revision/v2.1" in request_paths  # the newest tag that the repository has
    assert misspelled.stderr.startswith("etude: me/typo is not a local directory")


@pytest.mark.e2e
@pytest.mark.skipif(not EXTERNAL_DATASETS.exists(), reason="needs the external datasets in ../shared/data")
def test_external_datasets(tmp_path):
    assert "lacks 15 table(s) and 29 video(s)" in capture_import_error(tmp_path, EXTERNAL_DATASETS / "koch-v21-partial")
    result = etude(tmp_path, "import", EXTERNAL_DATASETS / "gr1-sim-v20")
    assert (result["episodes"], result["frames"]) == (5, 2096)
    assert result["notes"] == [
        "Camera egoview is declared but has no files, so it is left out.",
        "Outcomes are read from the sparse reward.",
    ]
    assert len({episode.summary.start.instruction for episode in load_episodes(tmp_path)}) == 5
