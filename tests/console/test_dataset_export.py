"""What `etude export` selects, and how it treats its destination."""

import errno
import io
import json
import os
from pathlib import Path

import msgspec
import pytest

from etude.datasets.export_staging import stage_export
from etude.datasets.robot_types import get_lerobot_names, get_robot_type
from etude_core.errors import EtudeError, WorkspaceWarning
from etude_core.storage import atomic_io
from etude_core.storage.workspace import Workspace
from etude_robot.factory import load_robot_spec
from tests.support.factories import INSTRUCTION, make_start_command, write_episode
from tests.support.in_process_cli import etude
from tests.support.lerobot_dataset_factory import KOCH_JOINT_NAMES


@pytest.fixture
def root(tmp_path):
    store = Workspace(tmp_path / "workspace").episodes
    for purpose in ("practice", "evaluation"):
        for outcome in ("success", "failure"):
            write_episode(store, f"{purpose}-{outcome}", [0.5] * 4, outcome, start_command=make_start_command(purpose))
    return tmp_path / "workspace"


@pytest.mark.parametrize(
    ("flags", "expected_counts"),
    [
        ((), (1, 0, 1, 2)),
        (("--successes",), (1, 0, 1, 2)),
        (("--failures",), (2, 1, 0, 2)),
        (("--evaluations",), (2, 0, 2, 0)),
        (("--only", "evaluation"), (1, 0, 1, 0)),
        (("--failures", "--evaluations"), (4, 2, 0, 0)),
    ],
)
def test_failures_and_evaluations_are_exported_only_on_request(tmp_path, root, flags, expected_counts):
    result = etude(root, "export", tmp_path / "out", *flags)
    keys = ("episodes", "failures", "omitted_failures", "omitted_evaluations")
    assert tuple(map(result.get, keys)) == expected_counts
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["total_episodes"] == expected_counts[0]


def test_empty_selection_names_the_flags(tmp_path, root):
    Workspace(root).episodes.relabel_episode("practice-success", "failure")
    with pytest.raises(EtudeError, match=r"--failures.*--evaluations"):
        etude(root, "export", tmp_path / "out")


def test_export_into_the_working_directory_keeps_it(tmp_path, root, monkeypatch):
    (tmp_path / "out/.out.abcd1234.partial/dataset").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "out")
    etude(root, "export", ".")
    assert sorted(path.name for path in Path().iterdir()) == ["data", "meta", "videos"]


def test_only_the_staging_directory_of_a_killed_export_is_removed(tmp_path, root):
    (stale := tmp_path / ".out.abcd1234.partial").mkdir()
    (unrelated := tmp_path / ".out.v2.abcd1234.partial").mkdir()
    with pytest.raises(EtudeError, match="exists already"), stage_export(tmp_path / "out") as running:  # noqa: PT012
        running.mkdir()
        etude(root, "export", tmp_path / "out")
        assert (stale.exists(), unrelated.exists(), running.exists()) == (False, True, True)


def test_full_disk_is_one_error_and_leaves_nothing(tmp_path, root, monkeypatch, capfd):
    class FullFile(io.FileIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(atomic_io.io, "FileIO", FullFile)
    with pytest.raises(EtudeError, match=r"out cannot be written \(No space left"):
        etude(root, "export", tmp_path / "out")
    assert ([path.name for path in tmp_path.iterdir()], capfd.readouterr().err) == (["workspace"], "")


def test_single_koch_arm_has_lerobots_type_and_joint_names(tmp_path):
    etude(tmp_path, "init", "koch-emulated")
    spec = load_robot_spec(workspace := Workspace(tmp_path))
    assert get_robot_type(workspace, spec) == "bi_koch_follower"
    space = msgspec.structs.replace(spec.action_space, names=spec.action_space.names[:6])
    one_arm = msgspec.structs.replace(spec, action_space=space)
    assert get_robot_type(workspace, one_arm) == "koch_follower"
    assert get_lerobot_names(one_arm, space.names) == tuple(f"{name}.pos" for name in KOCH_JOINT_NAMES)


@pytest.mark.parametrize("filename", ["eye.mp4", "journal.bin"])
def test_damaged_episode_is_named_and_skipped(tmp_path, root, filename):
    (Workspace(root).episodes.get_directory("practice-success") / filename).write_bytes(b"")
    expected_warning = f"practice-success is skipped.*{filename}"
    with pytest.warns(WorkspaceWarning, match=expected_warning):
        result = etude(root, "export", tmp_path / "out", "--evaluations")
    assert (result["episodes"], result["omitted_failures"]) == (1, 2)
    with pytest.warns(WorkspaceWarning, match=expected_warning), pytest.raises(EtudeError, match="is damaged"):
        etude(root, "export", tmp_path / "empty")


def test_instruction_selects_the_existing_task(tmp_path, root):
    assert etude(root, "export", tmp_path / "out", "--instruction", f"{INSTRUCTION.text.title()}.")["episodes"] == 1
    with pytest.warns(WorkspaceWarning, match="Did you mean"), pytest.raises(EtudeError, match="no such"):
        etude(root, "export", tmp_path / "empty", "--instruction", f"{INSTRUCTION.text}s")
