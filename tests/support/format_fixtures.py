"""Copies the workspaces of `tests/data/workspace_format_1`, and runs their models in the test's process."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from etude.training.runs import TrainingRun
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Observation, UsePolicy
from etude_core.transport.service import LaunchConfig
from etude_policy.inference.policy_runner import PolicyRunner
from etude_reward.models.combined_reward import CombinedReward, RewardInputs
from etude_reward.server import RewardServer

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "workspace_format_1"
# The directories that are copied, in order, to make each workspace.
LAYERS = {
    "direct": ("common", "text", "direct"),
    "flow": ("common", "text", "flow"),
    "base": ("common", "text", "base"),
    "pictures": ("common", "pictures"),
}


class InProcessRewardClient:
    """Answers the learner's `Score` requests from a reward server in the test's process."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._server = RewardServer(launch)

    def call(self, request, *_):
        return self._server.score_episode(request)


def compute_actions(launch: LaunchConfig, policy_path: str) -> np.ndarray:
    """Return the policy server's chunks [observations, ticks, axes] for the stored observations."""
    inputs = load_file(DATA_DIRECTORY / "observations.safetensors")
    episode = launch.workspace.episodes.load("0-demonstration")
    spec, instruction = episode.header.spec, episode.summary.start.instruction
    runner = PolicyRunner(launch.workspace, "cpu")
    runner.use_policy(UsePolicy(policy_path))
    chunks = []
    for index, image in enumerate(inputs["images"]):
        state, step = tuple(inputs["states"][index].tolist()), index * spec.chunk_ticks
        images, first_step = {"eye": image}, step + spec.lead_ticks
        observation = Observation(
            "robot", "episode", spec, instruction, "evaluation", 0, step, images, state, state, 0, first_step, True
        )
        chunk = runner.handle_observation(observation)
        assert chunk
        chunks.append(chunk.actions)
    return np.array(chunks)


def compute_scores(workspace: Workspace) -> np.ndarray:
    """Return the stored reward's progress [observations] for the stored observations."""
    inputs = load_file(DATA_DIRECTORY / "observations.safetensors")
    run = TrainingRun.load(workspace, None)
    encoders = Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu")
    features = encoders.encode_images(list(inputs["images"]))[:, None]
    object_positions = FeatureCache(encoders).localizer.locate_objects(run.instruction, [inputs["images"][0]])
    assert run.pretrain_request.reward
    reward = CombinedReward.load(workspace, run.pretrain_request.reward, encoders.spec, "cpu")
    return reward.compute_progress(
        RewardInputs(features, inputs["states"], encoders.encode_text(run.instruction.encoder_text), object_positions)
    )


def copy_fixture_workspace(fixture_name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Workspace:
    """Return a copy of the fixture. Its encoder resolves to a Hugging Face cache that is stored beside it."""
    hub_cache = shutil.copytree(DATA_DIRECTORY / "hub", tmp_path / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for layer in LAYERS[fixture_name]:
        shutil.copytree(DATA_DIRECTORY / layer, tmp_path / "workspace", dirs_exist_ok=True)
    return Workspace(tmp_path / "workspace")
