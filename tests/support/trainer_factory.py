"""Pretrains on stored episodes, and opens practice runs on them without any service."""

import numpy as np
from safetensors.torch import load_file

from etude_core.config.training_settings import apply_values, get_default_config
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Demonstrations, EpisodeScores, OpenRun, Pretrain
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.online_trainer import OnlineTrainer
from etude_policy.models.policy import Policy
from tests.support.factories import INSTRUCTION, make_start_command, write_episode

ENCODER_NAMES = ("keypoints", "layout")
SMALL_VALUES = {
    "sac.warmup_steps": 0,
    "sac.batch_size": 16,
    "perception.image_size_px": 56,
    "perception.updates": 12,
    "perception.online_updates": 2,
    "perception.batch_size": 8,
}


class LinearRewardClient:
    """Scores every episode with a progress that rises linearly from 0 to 0.5."""

    def __init__(self, root):
        self._store = Workspace(root).episodes

    def call(self, request, *_):
        return EpisodeScores(np.linspace(0, 0.5, len(self._store.load(request.episode).observed_ticks)))


def make_config(encoder="layout", values=()):
    return apply_values(get_default_config("small", encoder), SMALL_VALUES | dict(values))


def make_sources(encoders, root, reward_client=None):
    return EpisodeSources(Workspace(root), FeatureCache(encoders), reward_client)


def pretrain_policy(sources, request, device="cpu"):
    list(OfflineTrainer(request, sources, device).run())
    return request


def pretrain_slider(sources, encoder="layout", device="cpu", reward=None, values=()):
    """Write one demonstration and the failures `first` and `second`, and return the finished request."""
    store = sources.workspace.episodes
    write_episode(store, "demonstration", [1.0] * 9, "success", "success", make_start_command("demonstration"))
    for name, action in (("first", 0.5), ("second", -0.5)):
        write_episode(store, name, [action] * 9, "failure", "time_limit")
    request = Pretrain("policy", reward, Demonstrations(["demonstration"]), 10, config=make_config(encoder, values))
    return pretrain_policy(sources, request, device)


def open_run(sources, pretraining, run, *episodes, device="cpu", instruction=INSTRUCTION, **fields):
    return OnlineTrainer.resume(OpenRun(run, instruction, pretraining, 0, list(episodes), **fields), sources, device)


def load_policy(sources, path):
    """Load the policy at `path`, which is absolute or relative to the workspace."""
    return Policy.load(sources.workspace.root / path, sources.feature_cache.encoders.spec)


def load_run_tensors(sources, run):
    """Return the tensors of the published policy and of the checkpoint of `run`, by file name."""
    directory = sources.workspace.get_run_directory(run)
    return {name: load_file(directory / f"{name}.safetensors") for name in ("policy", "checkpoint")}
