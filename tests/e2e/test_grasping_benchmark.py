"""The single-task protocol on Meta-World, through the benchmark's runner, with small stages and small encoders."""

import numpy as np
import pytest

from benchmarks.common.demo_runs import measure_run
from benchmarks.grasping import summarize_runs
from etude.demo.config import DemoConfig, DemoOptions, make_single_task_config
from etude_core.config.training_settings import TrainingSettings
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from tests.support.demo_process import SMALL_TRAINING_FLAGS, load_episodes

OPTIONS = DemoOptions("pick-place", Instruction.parse("lift the puck"), 60, 0, "sparse", "cpu", demonstration_count=2)
DISTURBANCES = ("frozen_camera", "object_moved")


def run_benchmark(encoder_spec, workspace):
    settings = TrainingSettings.load(workspace.root, [flag.removeprefix("--set=") for flag in SMALL_TRAINING_FLAGS])
    config = DemoConfig(evaluation_episode_count=1, encoder_spec=encoder_spec, settings=settings)
    return measure_run(OPTIONS, make_single_task_config(config, OPTIONS.task), workspace, DISTURBANCES)


@pytest.fixture(scope="module")
def finished_run(tiny_encoder, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("grasping"))
    return workspace, run_benchmark(tiny_encoder, workspace)


def test_only_demonstrations_have_frames_of_both_cameras_at_every_tick(finished_run):
    root = finished_run[0].root
    for episode in load_episodes(root, "demonstration"):
        assert episode.summary.scene_seed.task == OPTIONS.task
        assert all(list(tick.frame_times) == ["corner", "wrist"] for tick in episode.ticks)
    for episode in load_episodes(root, "practice") + load_episodes(root, "evaluation"):
        assert all(bool(tick.frame_times) == tick.observed for tick in episode.ticks)


def test_the_run_directory_has_the_config_and_the_learner_metrics(finished_run):
    (run_directory,) = finished_run[0].root.glob("runs/*")
    assert TrainingSettings.load(run_directory).resolve_config("cpu").iql.updates == 20
    assert list(run_directory.glob("tensorboard/learner/*"))


def test_disturbances_change_the_frames_of_the_same_layout(finished_run):
    _, undisturbed, frozen, moved = (
        np.array([image for _, image in episode.iter_images("corner")], int)
        for episode in load_episodes(finished_run[0].root, "evaluation")
    )
    assert np.abs(frozen - undisturbed[0]).mean() < 1
    assert np.array_equal(moved[:2], undisturbed[:2])  # steps 0 and 6
    assert np.abs(moved[2] - undisturbed[2]).max() > 30


def test_a_finished_run_returns_its_stored_measurements(finished_run, tiny_encoder):
    workspace, measurements = finished_run
    episode_count = len(workspace.episodes.list_summaries())
    assert run_benchmark(tiny_encoder, workspace) == measurements
    assert len(workspace.episodes.list_summaries()) == episode_count
    summary = summarize_runs({"pick-place": [measurements]})
    assert {"min_success_after", "mean_frozen_camera_drop", "pick-place_object_moved"} <= summary.keys()
    assert summary["max_seconds"] > 0 < summary["max_peak_gb"]
