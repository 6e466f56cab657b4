"""The episode store with damaged, copied and stray files."""

import errno
import shutil

import numpy as np
import pytest
from msgspec import Struct

from etude_calibration.camera_shift import measure_camera_shifts
from etude_core.errors import DamagedFileError, WorkspaceWarning
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.episode_store import EpisodeStore
from etude_core.storage.safetensors_io import load_tensors, save_tensors
from etude_core.transport.file_transfer import list_episode_data_files
from tests.support.factories import make_start_command, write_episode


@pytest.fixture
def store(tmp_path):
    store = EpisodeStore(tmp_path / "episodes")
    for name in ("one", "two"):
        write_episode(store, name, [1.0] * 5)
    return store


def list_outcomes(store):
    return {summary.episode: summary.outcome for summary in store.list_summaries()}


@pytest.mark.parametrize("replacement", ["empty", "other_episode"])
def test_changed_label_is_recovered_from_the_backup(store, replacement):
    store.relabel_episode("one", "discarded")
    content = b"" if replacement == "empty" else (store.root / "two/summary.json").read_bytes()
    (store.root / "one/summary.json").write_bytes(content)
    with pytest.warns(WorkspaceWarning, match="its backup is used"):
        assert list_outcomes(store) == {"one": "discarded", "two": "success"}
    assert len(store.repair_episodes()) == 1
    assert not store.scan_episodes().problems
    assert store.read_summary("one").outcome == "discarded"
    assert (store.root / "one/summary.json.damaged").read_bytes() == content


def test_label_from_the_journal_is_a_warning_until_it_is_confirmed(store):
    (store.root / "one/summary.json").unlink()
    with pytest.warns(WorkspaceWarning, match="success, as recorded.*--label one"):
        assert list_outcomes(store) == {"one": "success", "two": "success"}
    store.relabel_episode("one", "failure")
    assert not store.scan_episodes().problems


def test_episode_with_no_readable_record_is_skipped(store):
    for filename in ("summary.json", "journal.bin"):
        (store.root / "one" / filename).write_bytes(b"")
    with pytest.warns(WorkspaceWarning, match="skipped.*one/summary.json"):
        assert list_outcomes(store) == {"two": "success"}


def test_copied_directory_is_listed_once_and_a_renamed_one_is_repaired(store):
    shutil.copytree(store.root / "one", store.root / "one copy")
    (store.root / "two").rename(store.root / "two-good")
    scan = store.scan_episodes()
    assert [summary.episode for summary in scan.summaries] == ["one"]
    assert ["one copy" in scan.problems[0], "two-good" in scan.problems[1]] == [True, True]
    store.repair_episodes()
    assert sorted(path.name for path in store.root.iterdir()) == ["one", "one copy", "two"]


def test_stray_files_are_neither_videos_nor_uploaded(store):
    for path in ("one/._eye.mp4", "one/eye (1).mp4", ".DS_Store", "notes.txt"):
        (store.root / path).write_bytes(b"stray")
    assert not store.scan_episodes().problems
    assert store.list_video_paths("one") == [store.root / "one/eye.mp4"]
    uploads = list_episode_data_files(store.root.parent, "episodes/one/summary.json")
    assert uploads == ["episodes/one/eye.mp4", "episodes/one/journal.bin"]


def test_zeroed_tensor_data_fails_the_checksum(tmp_path):
    path = tmp_path / "model.safetensors"
    save_tensors(path, {"weight": np.ones(100), "scalar": np.array(True), "empty": np.zeros((0, 3))}, Struct())
    assert load_tensors(path, Struct)[0]["weight"].all()
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(DamagedFileError, match="checksum"):
        load_tensors(path, Struct)


def test_full_disk_error_names_the_file_and_leaves_no_partial_one(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*report\.html"):
        write_atomically(tmp_path / "report.html", b"page")
    assert not list(tmp_path.iterdir())


def test_camera_check_uses_the_latest_readable_demonstration(store):
    for name in ("x-older", "y-latest"):
        episode = write_episode(store, name, [1.0], start_command=make_start_command("demonstration"))
    images = {"eye": next(episode.iter_images("eye"))[1]}
    (episode.directory / "eye.mp4").unlink()
    with pytest.warns(WorkspaceWarning, match="y-latest is skipped"):
        assert list(measure_camera_shifts(store, images)) == ["eye"]
