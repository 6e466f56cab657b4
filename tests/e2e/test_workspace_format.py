"""Workspaces that commit f7c1638 wrote must still open, resume and give the same outputs.

`tests/data/workspace_format_1/README.md` describes the fixtures. Never regenerate them to make a test pass.
"""

import json
import tempfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from etude.training.runs import TrainingRun
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import OpenRun
from etude_core.transport.service import LaunchConfig
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.online_trainer import OnlineTrainer
from tests.support.cli_driver import run_etude
from tests.support.format_fixtures import (
    DATA_DIRECTORY,
    LAYERS,
    InProcessRewardClient,
    compute_actions,
    compute_scores,
    copy_fixture_workspace,
)

ACTION_TOLERANCE = 0.02  # joint units, in a range of 200
SCORE_TOLERANCE = 0.002  # progress, in [0, 1]


@pytest.fixture(params=LAYERS)
def fixture_name(request):
    return request.param


@pytest.fixture
def expected(fixture_name):
    return json.loads((DATA_DIRECTORY / "expected" / f"{fixture_name}.json").read_text())


@pytest.fixture
def workspace(fixture_name, tmp_path, monkeypatch) -> Workspace:
    return copy_fixture_workspace(fixture_name, tmp_path, monkeypatch)


@pytest.fixture
def launch(workspace: Workspace):
    with tempfile.TemporaryDirectory() as socket_directory:  # pytest's own paths are too long for sockets
        yield LaunchConfig(str(workspace.root), socket_directory, "cpu", ())


def test_episodes_load_with_their_labels_and_frames(workspace: Workspace, expected):
    assert run_etude(workspace.root, "episodes") == expected["episodes"]
    for summary in workspace.episodes.list_summaries():
        episode = workspace.episodes.load(summary.episode)
        frames = np.array([images["eye"] for _, images in episode.iter_observations()])
        assert frames.shape == (len(episode.observed_ticks), 48, 64, 3)
        assert frames.mean() == pytest.approx(expected["mean_pixel_values"][summary.episode], abs=3)
        assert episode.sent_actions.sum() == pytest.approx(expected["action_sums"][summary.episode])


@pytest.mark.parametrize("version", ["pretrained", "practiced"])
def test_policy_gives_the_stored_actions(launch: LaunchConfig, expected, version):
    run = TrainingRun.load(launch.workspace, None)
    assert run.versions == expected["versions"]
    actions = compute_actions(launch, run.require_version_path(0 if version == "pretrained" else run.active_version))
    np.testing.assert_allclose(actions, expected["actions"][version], rtol=0, atol=ACTION_TOLERANCE)


def test_reward_gives_the_stored_scores(workspace: Workspace, expected):
    np.testing.assert_allclose(compute_scores(workspace), expected["scores"], rtol=0, atol=SCORE_TOLERANCE)


def test_run_resumes_from_its_checkpoint_and_learns_one_more_episode(launch: LaunchConfig, expected):
    workspace = launch.workspace
    run = TrainingRun.load(workspace, None)
    assert run.name == expected["run"]
    *learned_episodes, new_episode = [
        e.episode for e in workspace.episodes.list_summaries() if e.start.series == run.series
    ]
    memory_directory = workspace.get_run_directory(run.name) / "memories"
    memory_inodes = {path: path.stat().st_ino for path in memory_directory.iterdir()}
    features = FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu"))
    request = OpenRun(run.name, run.instruction, run.pretrain_request, 0, learned_episodes, True)
    trainer = OnlineTrainer.resume(request, EpisodeSources(workspace, features, InProcessRewardClient(launch)), "cpu")

    resumed = trainer.publish_policy()
    assert (resumed.version, resumed.update_count) == (expected["versions"][-1], expected["updates"])
    actions = compute_actions(launch, resumed.policy_path)
    np.testing.assert_allclose(actions, expected["actions"]["practiced"], rtol=0, atol=ACTION_TOLERANCE)
    assert {path: path.stat().st_ino for path in memory_directory.iterdir()} == memory_inodes  # none was rebuilt

    trainer.train_on_episode(new_episode)
    updated = trainer.publish_policy()
    assert updated.version == resumed.version + 1
    assert updated.update_count > resumed.update_count
    stored_keys = load_file(memory_directory / f"{learned_episodes[0]}.safetensors").keys()
    assert load_file(memory_directory / f"{new_episode}.safetensors").keys() == stored_keys


def test_train_computes_the_stored_model_names(workspace: Workspace, fixture_name, expected):
    def read_model_files():
        return {path.name: set(load_file(path)) for path in workspace.root.glob("models/*.safetensors")}

    stored_files = read_model_files()
    flags = ["--updates", "20", "--device", "cpu", "--set", "perception.encoder=layout"]
    if fixture_name == "base":
        flags += ["--base", f"{workspace.root}/plugins.py:Policy", "--patience", "20"]
    result = run_etude(workspace.root, "train", *flags)[-1]
    assert (result["reward"], result["policy"]) == (expected["reward"], expected["policy"])
    assert read_model_files() == stored_files
    assert TrainingRun.load(workspace, None).name == expected["run"]
    assert workspace.get_encoder_spec().get_directory(workspace.cache_directory).name == expected["encoder_cache"]
