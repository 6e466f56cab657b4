"""Previewing, replacing and undoing an import, and its detection of duplicates."""

import shutil

import pytest

from etude_core.errors import EtudeError, WorkspaceWarning
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.workspace import Workspace
from tests.console.dataset_checks import capture_import_error, load_episodes
from tests.support.factories import write_episode
from tests.support.in_process_cli import etude
from tests.support.lerobot_dataset_factory import RIG_COMPATIBLE_OPTIONS, edit_rows, write_dataset, write_tasks


def list_labels(root):
    return [(one.outcome, one.start.instruction.text) for one in Workspace(root).episodes.list_summaries()]


def test_dry_run_writes_nothing(tmp_path):
    result = etude(tmp_path / "workspace", "import", write_dataset(tmp_path / "dataset"), "--dry-run")
    assert (result["episodes"], result["frames"], (tmp_path / "workspace").exists()) == (2, 40, False)


def test_correction_needs_replace_and_can_be_undone(tmp_path):
    root = tmp_path / "workspace"
    dataset = write_dataset(tmp_path / "dataset", episode_count=1)
    etude(root, "import", dataset)
    assert etude(root, "import", dataset)["notes"] == []
    flags = ("--label", "failure", "--instruction", "stack them")
    assert "--replace" in " ".join(etude(root, "import", dataset, *flags)["notes"])
    assert list_labels(root) == [("success", "pick up the cube")]
    assert etude(root, "import", dataset, *flags, "--replace")["replaced"] == 1
    assert list_labels(root) == [("failure", "stack them")]
    assert etude(root, "import", "--undo", "--dry-run")["removed"] == 1
    assert etude(root, "import", "--undo")["restored"] == 1
    assert list_labels(root) == [("success", "pick up the cube")]
    etude(root, "import", dataset, "--undo")
    assert (list_labels(root), len(list(root.glob("trash/*/*/journal.bin")))) == ([], 2)
    with pytest.raises(EtudeError, match="no import to undo"):
        etude(root, "import", "--undo")
    assert etude(root, "import", dataset)["episodes"] == 1


def test_replace_follows_an_edited_sentence(tmp_path):
    root = tmp_path / "workspace"
    etude(root, "import", dataset := write_dataset(tmp_path / "dataset", episode_count=1))
    write_tasks(dataset, "lift the cube")
    assert "under another sentence" in " ".join(etude(root, "import", dataset, "--dry-run")["notes"])
    etude(root, "import", dataset, "--replace")
    assert list_labels(root) == [("success", "lift the cube")]


def test_replace_follows_a_changed_rig_and_undo_reverts_only_its_own_home_pose(tmp_path):
    workspace = Workspace(root := tmp_path / "workspace")
    etude(root, "init", "koch-emulated")
    etude(root, "import", dataset := write_dataset(tmp_path / "dataset", episode_count=1, **RIG_COMPATIBLE_OPTIONS))
    workspace.rig_config_path.write_text(workspace.rig_config_path.read_text().replace("rate_hz = 30", "rate_hz = 20"))
    (note,) = etude(root, "import", dataset)["notes"]
    assert "--replace" in note
    etude(root, "import", dataset, "--replace")
    assert [episode.header.spec.rate_hz for episode in load_episodes(root)] == [20]
    etude(root, "import", "--undo")
    assert workspace.calibration_store.read("home", JointPose)
    etude(root, "import", "--undo")
    assert not workspace.calibration_store.read("home", JointPose)


def test_uncalibrated_rig_is_not_reported_as_a_mismatch(tmp_path):
    etude(root := tmp_path / "workspace", "init", "koch-emulated")
    shutil.rmtree(root / "calibration")
    message = capture_import_error(root, write_dataset(tmp_path / "dataset", episode_count=1))
    assert "etude calibrate joints" in message
    assert "does not fit" not in message


def test_repeated_episode_of_one_dataset_enters_once(tmp_path):
    dataset = write_dataset(tmp_path / "dataset")
    edit_rows(dataset, lambda row, frame: row | {"observation.state": [frame] * 6, "action": [frame + 1] * 6})
    result = etude(tmp_path / "workspace", "import", dataset)
    assert result["episodes"] == 1
    assert "Duplicates of earlier episodes" in " ".join(result["notes"])


@pytest.mark.parametrize("flags", [(), ("--replace",), ("--reward-only",), ("--instruction", "do it")])
def test_own_export_of_recorded_episodes_is_known(tmp_path, flags):
    write_episode(Workspace(root := tmp_path / "workspace").episodes, "a", [0.5, 1.0, -0.25, 0.75, 0.5])
    etude(root, "export", tmp_path / "out")
    result = etude(root, "import", tmp_path / "out", *flags)
    assert (result["episodes"], result["known"], len(load_episodes(root))) == (0, 1, 1)


def test_own_export_of_resampled_imports_is_known(tmp_path):
    etude(root := tmp_path / "workspace", "init", "koch-emulated")
    etude(root, "import", write_dataset(tmp_path / "dataset", episode_count=1, fps=50, **RIG_COMPATIBLE_OPTIONS))
    etude(root, "export", tmp_path / "out", "--width", "64")
    assert etude(root, "import", tmp_path / "out")["known"] == 1


def test_imported_sentence_takes_the_stored_wording(tmp_path):
    etude(root := tmp_path / "workspace", "import", write_dataset(tmp_path / "first", episode_count=1))
    write_tasks(dataset := write_dataset(tmp_path / "second"), "Pick up the cube.")
    result = etude(root, "import", dataset)
    assert (result["episodes"], result["known"]) == (1, 1)
    assert list_labels(root) == [("success", "pick up the cube")] * 2
    assert etude(root, "import", dataset)["notes"] == []
    with pytest.warns(WorkspaceWarning, match='Did you mean "pick up the cube"') as caught:
        etude(root, "import", dataset, "--instruction", "pick up teh cube", "--replace")
    assert len(caught) == 1


def test_punctuation_variants_in_one_dataset_are_one_task(tmp_path):
    write_tasks(dataset := write_dataset(tmp_path / "dataset"), "lift it", "Lift it!")
    edit_rows(dataset, lambda row, frame: row | {"task_index": row["episode_index"]})
    etude(root := tmp_path / "workspace", "import", dataset)
    assert list_labels(root) == [("success", "lift it")] * 2


def test_undone_import_can_be_restored_from_the_trash(tmp_path):
    workspace = Workspace(root := tmp_path / "workspace")
    etude(root, "import", write_dataset(tmp_path / "dataset", episode_count=1))
    (summary,) = workspace.episodes.list_summaries()
    directory = workspace.episodes.get_directory(summary.episode)
    stray_copy = shutil.copytree(directory, f"{directory} copy")
    assert etude(root, "import", "--undo")["removed"] == 1
    shutil.rmtree(stray_copy)
    assert workspace.trash.list_summaries() == [summary]
    etude(root, "episodes", "--restore", summary.episode)
    assert workspace.episodes.list_summaries() == [summary]


def test_damaged_episode_does_not_block_an_import(tmp_path):
    etude(root := tmp_path / "workspace", "import", dataset := write_dataset(tmp_path / "dataset"))
    (load_episodes(root)[-1].directory / "journal.bin").write_bytes(b"")
    with pytest.warns(WorkspaceWarning, match=r"journal\.bin"):
        assert etude(root, "import", dataset, "--replace")["replaced"] == 2
    assert len(load_episodes(root)) == 2
