"""The Python interface and its examples, on a workspace that `etude.train` trains."""

import json
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

import etude
from etude.training import runs
from etude_core.storage.workspace import Workspace
from etude_core.transport.openpi_protocol import encode_message, extract_array
from tests.support.cli_driver import run_etude
from tests.support.lerobot_dataset_factory import write_dataset

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TRAINING_TOML = "[perception]\nupdates = 5\nimage_size_px = 56\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_encoder) -> Path:
    """A workspace with three imported demonstrations and no rig."""
    directory = tmp_path_factory.mktemp("api")
    root = directory / "workspace"
    run_etude(root, "import", str(write_dataset(directory / "dataset", episode_count=3)))
    Workspace(root).pin_encoder_spec(tiny_encoder)
    (root / "training.toml").write_text(TRAINING_TOML)
    return root


@pytest.fixture(scope="module")
def result(root: Path) -> etude.TrainingResult:
    return etude.train(root, updates=10, settings={"sac": {"utd_ratio": 8}}, device="cpu")


def make_observation(episode: etude.Episode, step: int) -> dict[str, object]:
    return {"observation/top": episode.frames["top"][step], "observation/state": episode.states[step]}


def test_train_saves_the_settings_and_evaluates_the_policy(root, result):
    pretraining = runs.require_pretraining(Workspace(root))
    config = pretraining.config
    assert (pretraining.model, pretraining.reward, pretraining.steps) == (result.policy, result.reward, 10)
    assert (config.perception.encoder, config.perception.updates, config.sac.utd_ratio) == ("keypoints", 5, 8)
    assert result.held_out_errors.episode_count >= 1
    assert result.keypoint_counts.keys() == {"top"}
    assert (result.warning is None) == bool(result.keypoint_counts["top"])
    assert Image.open(result.attention_path).format == "PNG"


def test_train_command_reuses_the_models_and_reports_the_evaluation(root, result):
    fields = run_etude(root, "train", "--updates", "10", "--device", "cpu")[-1]
    assert (fields["reward"], fields["policy"]) == (result.reward, result.policy)
    assert fields["held_out_errors"].keys() == {"episode_count", "policy", "other_frames", "mean_action"}
    assert (fields["keypoint_counts"], fields["attention"]) == (result.keypoint_counts, str(result.attention_path))


def test_loaded_policy_matches_the_openpi_server(root, result):
    episode = etude.open_workspace(root).list_episodes()[0]
    observations = [make_observation(episode, step) for step in (0, 6, 12)]
    command = [sys.executable, "-m", "etude", "serve", "policy", "--port", "0", "--json", "--workspace", str(root)]
    with subprocess.Popen([*command, "--device", "cpu"], stdout=subprocess.PIPE) as server:
        try:
            with connect(json.loads(server.stdout.readline())["url"], proxy=None) as connection:
                metadata = msgpack.unpackb(connection.recv())
                replies = []
                for observation in observations:
                    connection.send(encode_message(observation))
                    replies.append(msgpack.unpackb(connection.recv()))
        finally:
            server.terminate()

    with etude.load_policy(root, device="cpu") as policy:
        assert json.loads(json.dumps(policy.metadata)) == metadata
        assert (policy.instruction, policy.version) == ("pick up the cube", 0)
        for _ in range(2):
            for observation, expected in zip(observations, replies, strict=True):
                reply = policy.infer(observation)
                assert reply.keys() == expected.keys()
                assert reply["actions"].dtype == np.float32
                np.testing.assert_allclose(reply["actions"], extract_array(expected, "actions"), atol=1e-3)
            policy.reset()


def test_policy_names_invalid_arguments(root, result):
    with pytest.raises(etude.EtudeError, match="no version 3"):
        etude.load_policy(root, version=3)
    observation = make_observation(etude.open_workspace(root).list_episodes()[0], 0)
    with etude.load_policy(root, "pick up the cube", 0, device="cpu") as policy:
        with pytest.raises(etude.EtudeError, match="observation/state must have 6 values"):
            policy.infer(observation | {"observation/state": [0.0]})
        assert policy.infer(observation | {"reset": np.True_})["actions"].shape == (6, 6)
    with pytest.raises(etude.EtudeError, match="closed"):
        policy.infer(observation)


def test_loaded_reward_matches_the_score_command(root, result):
    episode = etude.open_workspace(root).list_episodes()[0]
    run_etude(root, "score", "--device", "cpu")
    expected = json.loads(Workspace(root).get_progress_path(episode.name).read_text())
    steps = episode.observation_steps
    with etude.load_reward(root, device="cpu") as reward:
        assert reward.name == result.reward
        np.testing.assert_allclose(reward.score_episode(episode), expected, atol=1e-5)
        frames = {"top": episode.frames["top"][steps]}
        np.testing.assert_allclose(reward.score_frames(frames, episode.instruction), expected, atol=1e-4)
        with pytest.raises(etude.EtudeError, match=r"frames\['top'\] must be uint8"):
            reward.score_frames({"top": frames["top"] / 255}, episode.instruction)
        with pytest.raises(etude.EtudeError, match="states must be"):
            reward.score_frames(frames, episode.instruction, episode.states)


@pytest.mark.parametrize(
    ("script", "arguments", "expected_text"),
    [
        ("list_episodes.py", [], "frames of top (20, 48, 64, 3)"),
        ("run_policy.py", [], "gripper.pos: mean absolute error"),
        ("score_episodes.py", [], "success, final progress"),
        ("train_policy.py", ["10"], "Held-out action error"),
    ],
)
def test_example_runs(root, result, script, arguments, expected_text):
    process = subprocess.run(
        [sys.executable, EXAMPLES_DIRECTORY / script, root, *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert expected_text in process.stdout


def test_train_policy_reuses_the_reward_of_train_reward(root, result):
    reward_name = run_etude(root, "train", "reward", "--updates", "7", "--device", "cpu")[-1]["reward"]
    assert reward_name != result.reward
    assert etude.train(root, part="policy", updates=3, device="cpu").reward == reward_name
    assert runs.require_pretraining(Workspace(root)).config.reward.updates == 7
