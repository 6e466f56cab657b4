"""`etude status`, `rename`, `prune`, `--version`, and the edits of `etude episodes`."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from etude.cli.main import main
from etude.training.names import SeriesName
from etude.training.requests import make_reward_request
from etude.training.runs import TrainingRun, resolve_instruction
from etude_core.errors import EtudeError, WorkspaceWarning
from etude_core.schema.episode_records import StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.schema.task_names import normalize_task_name
from etude_core.storage.episode_store import EpisodeWriter
from etude_core.transport import openpi_protocol
from etude_learner.data.trajectory import Trajectory
from etude_policy.serving.request_translation import RequestTranslator
from tests.support.factories import write_episode
from tests.support.format_fixtures import copy_fixture_workspace
from tests.support.in_process_cli import etude

DEMONSTRATION = "0-demonstration"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return copy_fixture_workspace("direct", tmp_path, monkeypatch)


@pytest.fixture
def run(workspace):
    return TrainingRun.load(workspace, None)


def read_files(directory: Path):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_evaluation(run, name, outcome, version):
    series = SeriesName("eval", run.instruction.task_digest, run.pretrain_request.model, "20260101-120000", version)
    start = StartCommand(run.instruction, "evaluation", str(series), max_steps=100)
    write_episode(run.workspace.episodes, name, [1.0] * 9, outcome, "label", start)


def test_status_lists_tasks_models_versions_and_disk_use(workspace, run, capsys):
    status = etude(workspace.root, "status")
    (task,) = status["tasks"]
    assert task["episodes"]["demonstration"] == {"success": 3, "discarded": 1}
    assert task["runs"] == [{"policy": status["policy"], "versions": [0, 1, 2], "pinned_version": None}]
    assert status["disk_bytes"]["episodes"] == sum(map(len, read_files(workspace.episodes.root).values()))
    assert main(["status", "--verify", "--workspace", str(workspace.root)]) == 0
    assert "0 to 2" in capsys.readouterr().out
    (workspace.episodes.root / DEMONSTRATION / "eye.mp4").unlink()
    assert main(["status", "--verify", "--workspace", str(workspace.root)]) == 1
    assert f"Problem: Episode {DEMONSTRATION}" in capsys.readouterr().out


def test_deleted_episode_is_restored_unchanged(workspace):
    expected = read_files(workspace.episodes.root)
    with pytest.raises(EtudeError, match="no episode"):
        etude(workspace.root, "episodes", "--delete", DEMONSTRATION, "../models")
    etude(workspace.root, "episodes", "--delete", DEMONSTRATION)
    assert len(workspace.list_demonstrations()) == 2
    assert etude(workspace.root, "episodes", "--trash")["episode"] == DEMONSTRATION
    etude(workspace.root, "episodes", "--restore", DEMONSTRATION)
    assert read_files(workspace.episodes.root) == expected


def test_imported_episode_is_trimmed_and_restored_within_its_batch(workspace):
    with workspace.episodes.open_import_batch() as (prefix, staging_directory):
        name = f"{prefix}000001"
        source = write_episode(workspace.trash, "source", [1.0] * 9)
        writer = EpisodeWriter(staging_directory / name, replace(source.header, episode=name))
        for tick, image in source.iter_images("eye"):
            writer.add_tick(tick, {"eye": image})
        writer.finalize_episode(replace(source.summary, episode=name))
    trimmed_name = etude(workspace.root, "episodes", "--trim", name, 0.4, 9)["episode"]
    assert trimmed_name in [summary.episode for summary in workspace.episodes.list_summaries()]
    etude(workspace.root, "episodes", "--restore", name)
    assert workspace.episodes.find_damage(name) is None


def test_trim_keeps_frames_aligned_with_actions_and_is_undone_by_restore(workspace):
    original = write_episode(workspace.episodes, "long", np.linspace(0.1, 0.8, 20).tolist())
    original_frames = [image for _, image in original.iter_images("eye")]
    expected_files = read_files(workspace.episodes.root)
    result = etude(workspace.root, "episodes", "--trim", "long", 0.5, 1.5)  # decisions are 0.4 s apart
    assert (result["episode"], result["steps"], result["seconds"]) == ("long.trim1", 12, 1.2)
    trimmed = workspace.episodes.load("long.trim1")
    np.testing.assert_array_equal(trimmed.sent_actions, original.sent_actions[4:16])
    frames = np.array([image for _, image in trimmed.iter_images("eye")], float)
    assert np.abs(frames - original_frames[4:17]).mean() < 2
    assert Trajectory.from_episode(trimmed).durations.tolist() == [1, 1, 1]
    assert etude(workspace.root, "episodes", "--restore", "long")["deleted"] == ["long.trim1"]
    assert read_files(workspace.episodes.root) == expected_files


@pytest.mark.parametrize("times", [("2", "1"), ("nan", "1"), ("0", "nan"), ("900", "901"), ("0", "900"), ("a", "1")])
def test_invalid_trim_changes_nothing(workspace, times):
    expected = read_files(workspace.episodes.root)
    with pytest.raises(EtudeError, match="--trim"):
        etude(workspace.root, "episodes", "--trim", DEMONSTRATION, *times)
    assert read_files(workspace.episodes.root) == expected


def test_reinstructing_changes_the_model_name_until_it_is_undone(workspace, run):
    def compute_reward_name():
        return make_reward_request(workspace, workspace.list_demonstrations(), 10, "rewind", None).model

    expected_name = compute_reward_name()
    etude(workspace.root, "episodes", "--instruct", DEMONSTRATION, "open the door")
    assert workspace.episodes.read_summary(DEMONSTRATION).start.instruction.text == "open the door"
    assert compute_reward_name() != expected_name
    etude(workspace.root, "episodes", "--instruct", DEMONSTRATION, run.instruction.text)
    assert compute_reward_name() == expected_name


@pytest.mark.parametrize("fixture_name", ["direct", "pictures"])
def test_renamed_task_keeps_its_run_and_its_model_input(tmp_path, monkeypatch, fixture_name):
    workspace = copy_fixture_workspace(fixture_name, tmp_path, monkeypatch)
    old = TrainingRun.load(workspace, None)
    old_name = re.sub(r"\{.*?\}", "{}", old.instruction.text)
    new_name = "orbit" + " {}" * len(old.instruction.images)
    assert etude(workspace.root, "rename", old_name, new_name)["episodes"] == 7
    for raw_instruction in (None, new_name, old_name):
        new = TrainingRun.load(workspace, raw_instruction)
        assert new.instruction.text.startswith("orbit")
        assert (new.name, new.series, new.versions) == (old.name, old.series, old.versions)
        assert new.instruction.encoder_text == old.instruction.encoder_text
    etude(workspace.root, "rename", new_name, old_name)
    assert TrainingRun.load(workspace, None).instruction == old.instruction


def test_rename_rejects_an_unknown_task_and_a_name_in_use(workspace, run):
    with pytest.raises(EtudeError, match=f'Did you mean "{run.instruction.text}"'):
        etude(workspace.root, "rename", f"{run.instruction.text}s", "orbit")
    etude(workspace.root, "episodes", "--instruct", DEMONSTRATION, "open the door")
    with pytest.raises(EtudeError, match="is another task"):
        etude(workspace.root, "rename", run.instruction.text, "Open the door.")


def test_case_and_punctuation_name_the_existing_task(workspace, run):
    assert TrainingRun.load(workspace, f"{run.instruction.text.title()}.") == run
    with pytest.warns(WorkspaceWarning, match=f'is a new task. Did you mean "{run.instruction.text}"'):
        assert resolve_instruction(workspace, f"{run.instruction.text}s") != run.instruction


def test_stored_tasks_that_differ_in_punctuation_keep_their_digests(workspace, run):
    other = Instruction.parse(f"{run.instruction.text}.")
    write_episode(workspace.episodes, "other", [1.0], start_command=StartCommand(other, "demonstration", "series", 9))
    assert [resolve_instruction(workspace, one.text) for one in (other, run.instruction)] == [other, run.instruction]


def test_numbers_and_signs_distinguish_tasks():
    texts = ("move 1.5 cm", "move 15 cm", "move 1 5 cm", "move -15 cm", "move .15 cm")
    assert len({normalize_task_name(Instruction.parse(text)) for text in texts}) == len(texts)


def test_prune_keeps_the_latest_pinned_and_evaluated_versions_and_the_encoders(workspace, run):
    for version in range(3, 8):
        workspace.get_version_path(run.name, version).write_bytes(workspace.get_version_path(run.name, 2).read_bytes())
    workspace.get_version_path(run.name, 8).write_bytes(b"")  # a damaged version does not count as kept
    run.pin_version(2)
    add_evaluation(run, "evaluation", "success", version=4)
    for path in ("frames/56px/one.safetensors", "encoder/features/one.safetensors", "encoder/images.onnx"):
        (workspace.cache_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (workspace.cache_directory / path).write_bytes(b"12345")
    flags = ("prune", "--cache", "--keep-versions", 2)
    assert etude(workspace.root, *flags, "--dry-run")["versions"] == 3
    assert etude(workspace.root, *flags)["cache_bytes"] == 10
    assert run.versions == [0, 2, 4, 6, 7, 8]
    assert [path.name for path in read_files(workspace.cache_directory)] == ["images.onnx"]
    with pytest.raises(EtudeError, match="has versions 0, 2, 4, 6 to 8"):
        run.require_version_path(5)


def test_report_counts_excluded_evaluations(workspace, run):
    for index, outcome in enumerate(("success", "failure", "discarded", "unlabelled")):
        add_evaluation(run, f"evaluation{index}", outcome, version=2)
    with pytest.raises(EtudeError, match="is an evaluation"):
        etude(workspace.root, "episodes", "--trim", "evaluation1", 0.4, 1)
    etude(workspace.root, "episodes", "--delete", "evaluation1")
    page = Path(etude(workspace.root, "report")["report"]).read_text()
    assert "not counted: 1 discarded, 1 interrupted, 1 deleted" in page


def test_instruction_outside_the_output_encoding_is_escaped(workspace, monkeypatch):
    etude(workspace.root, "episodes", "--instruct", DEMONSTRATION, "窓を閉める")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(output := io.BytesIO(), "latin-1"))
    assert main(["episodes", "--workspace", str(workspace.root)]) == 0
    assert rb"\u7a93" in output.getvalue()


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"etude \d+\.\d+\S*\n", capsys.readouterr().out)


def test_served_prompt_with_the_new_name_selects_the_renamed_task(workspace, run):
    etude(workspace.root, "rename", run.instruction.text, "orbit")
    robot = run.load_robot_spec()
    translator = RequestTranslator("client", robot, TrainingRun.load(workspace, None).instruction)
    request = {
        openpi_protocol.PROMPT_KEY: "Orbit!",
        openpi_protocol.STATE_KEY: np.zeros(len(robot.state_names)),
        openpi_protocol.get_camera_key("eye"): np.zeros((48, 64, 3), np.uint8),
    }
    assert translator.parse_request(request).instruction.task_digest == run.instruction.task_digest
