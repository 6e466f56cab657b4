"""Truncates, zeroes, deletes or copies each file of a workspace in turn, and runs what reads it.

A reader must give its result for the intact workspace, or else warn or raise `EtudeError` with the damaged file's name.
Any other exception fails the test.
"""

import random
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from etude.datasets.exporter import export_dataset, select_episodes
from etude.housekeeping.status import collect_status
from etude.reporting.episode_rows import make_episode_row
from etude.training.runs import TrainingRun, get_latest_reward
from etude_core.config.rig_config import load_rig_config
from etude_core.config.training_settings import get_default_config
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError, WorkspaceWarning, emit_warning
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import OpenRun
from etude_core.transport.service import LaunchConfig
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.online_trainer import OnlineTrainer
from tests.support.format_fixtures import (
    InProcessRewardClient,
    compute_actions,
    compute_scores,
    copy_fixture_workspace,
)
from tests.support.in_process_cli import etude

SEED = 0
FAULTS = ("truncate", "zero", "delete", "copy")
RELABELED_EPISODE = "1-demonstration"


def apply_fault(path: Path, fault: str, generator: random.Random) -> None:
    content = path.read_bytes()
    match fault:
        case "truncate":
            path.write_bytes(content[: generator.randrange(len(content) * 9 // 10)])
        case "zero":
            path.write_bytes(bytes(len(content)))
        case "delete":
            path.unlink()
        case "copy":  # as file managers and macOS name their copies
            for stem in (f"{path.stem} (copy)", f"{path.stem}-2", f"._{path.stem}"):
                path.with_stem(stem).write_bytes(content)


def make_launch(workspace: Workspace) -> LaunchConfig:
    return LaunchConfig(str(workspace.root), tempfile.mkdtemp(), "cpu", ())


def read_rows(workspace: Workspace):
    return {summary.episode: make_episode_row(summary) for summary in workspace.episodes.list_summaries()}


def read_episodes(workspace: Workspace):
    store = workspace.episodes
    return {
        summary.episode: (store.load(summary.episode).sent_actions.tolist(), store.list_video_paths(summary.episode))
        for summary in store.select_intact(store.list_summaries())
    }


def read_status(workspace: Workspace):
    status = collect_status(workspace, verify_files=True)
    for problem in status.problems:
        emit_warning(problem)
    return [(task.instruction, task.episodes) for task in status.tasks]


def read_run(workspace: Workspace):
    run = TrainingRun.load(workspace, None)
    path = run.require_version_path(run.active_version)
    return path, run.load_robot_spec(), get_latest_reward(workspace), workspace.get_encoder_spec()


def read_rig(workspace: Workspace):
    return load_rig_config(workspace.rig_config_path), workspace.calibration_store.read("home", JointPose)


def read_report(workspace: Workspace):
    return Path(etude(workspace.root, "report")["report"]).read_text()


def export_demonstrations(workspace: Workspace):
    names = select_episodes(workspace, None, "demonstration", include_failures=True, include_evaluations=False).names
    with tempfile.TemporaryDirectory() as output_directory:
        export_dataset(workspace, names, Path(output_directory), None, None)
        return names, [path.read_bytes() for path in sorted(Path(output_directory).glob("data/*/*.parquet"))]


def read_actions(workspace: Workspace):
    run = TrainingRun.load(workspace, None)
    return compute_actions(make_launch(workspace), run.require_version_path(run.active_version)).tolist()


def read_scores(workspace: Workspace):
    return compute_scores(workspace).tolist()


def resume_learner(workspace: Workspace):
    run = TrainingRun.load(workspace, None)
    names = [summary.episode for summary in workspace.episodes.list_summaries() if summary.start.series == run.series]
    features = FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu"))
    config = run.pretrain_request.config or get_default_config("small", "layout")
    config = replace(config, sac=replace(config.sac, utd_ratio=1, batch_size=8))
    request = OpenRun(run.name, run.instruction, run.pretrain_request, 0, names[:2], True, config=config)
    trainer = OnlineTrainer.resume(
        request, EpisodeSources(workspace, features, InProcessRewardClient(make_launch(workspace))), "cpu"
    )
    update = trainer.publish_policy()
    for warning in update.warnings:
        emit_warning(warning)
    durations = [np.sum(episode.trajectory.durations) for episode in trainer.replay.episodes]
    return update.version, update.update_count, durations, len(trainer.replay.demonstrations)


type Reader = Callable[[Workspace], object]
# These run for every fault.
FAST_READERS: tuple[Reader, ...] = (read_rows, read_episodes, read_status, read_run)
# These run for one fault, which the seed selects, of each file that matches the pattern.
SLOW_READERS: dict[Reader, str] = {
    read_rig: r"rig\.toml|calibration/",
    read_report: r"episodes/(2-demonstration|.*-973225-plugin)/",
    export_demonstrations: r"episodes/[01]-demonstration/",
    read_actions: r"workspace\.json|cache/.*\.(onnx|json)|models/(policy|trained)|runs/.*/versions/",
    read_scores: r"cache/.*\.(onnx|json)|models/(latest-)?reward",
    resume_learner: r"episodes/(1-demonstration|.*-139934-plugin)/|models/.*(arm|policy-\w+\.training)\.safetensors"
    r"|runs/.*/(checkpoint|memories)|cache/.*/0-demonstration",
}


def run_reader(reader: Reader, workspace: Workspace) -> tuple[object, str]:
    """Return the result, or None after an `EtudeError`, and the text of the warnings and the error."""
    with warnings.catch_warnings(record=True, action="always", category=WorkspaceWarning) as caught:
        try:
            result, error_text = reader(workspace), ""
        except EtudeError as error:
            result, error_text = None, str(error)
    return result, " ".join([error_text, *(str(one.message) for one in caught)]).strip()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as socket_root:  # pytest's own paths are too long for sockets
        monkeypatch.setattr(tempfile, "tempdir", socket_root)
        monkeypatch.setattr("os.fsync", lambda descriptor: None)
        monkeypatch.setattr("etude.reporting.html_report._render_curves", lambda episodes: str(len(episodes)))
        yield copy_fixture_workspace("direct", tmp_path, monkeypatch)


def test_damage_to_any_one_file_is_local_and_never_silent(workspace: Workspace, tmp_path):
    generator = random.Random(SEED)
    workspace.episodes.relabel_episode(RELABELED_EPISODE, "failure")
    expected = {reader: reader(workspace) for reader in (*FAST_READERS, *SLOW_READERS)}  # which fills the cache
    (workspace.root / "report.html").unlink()
    intact_root = shutil.copytree(workspace.root, tmp_path / "intact")
    failures = []
    for path in sorted(path.relative_to(intact_root) for path in intact_root.rglob("*") if path.is_file()):
        slow_fault = generator.choice(FAULTS)
        damaged_episode = path.parts[1] if path.parts[0] == "episodes" else None
        for fault in FAULTS:
            apply_fault(workspace.root / path, fault, generator)
            slow_readers = [one for one, pattern in SLOW_READERS.items() if re.match(pattern, str(path))]
            for reader in (*FAST_READERS, *(slow_readers if fault == slow_fault else ())):
                result, message = run_reader(reader, workspace)
                case = f"{reader.__name__} after {fault} of {path}: {message}"
                is_reported = path.name in message or (fault == "delete" and bool(message))
                is_untaught = (fault, path.name) == ("delete", "home.json")  # the console then asks for a home pose
                if result != expected[reader] and not is_reported and not is_untaught:
                    failures.append(f"silent change in {case}")
                must_be_unchanged = fault == "copy" or path.parts[0] == "cache" or reader is read_rows
                if result != expected[reader] and must_be_unchanged:
                    failures.append(f"change in {case}")
                if result is None and (damaged_episode or re.match(r"runs/.*/", str(path))):
                    failures.append(f"blocked {case}")
                if reader is read_episodes and isinstance(result, dict):
                    others = {name: value for name, value in expected[reader].items() if name != damaged_episode}
                    if {name: result.get(name) for name in others} != others:
                        failures.append(f"lost episode in {case}")
            shutil.rmtree(workspace.root)
            shutil.copytree(intact_root, workspace.root)
    assert not failures, "\n".join(failures)
