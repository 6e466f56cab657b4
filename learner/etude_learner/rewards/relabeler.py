"""Computes the rewards of replay's transitions, from the progress model and from the operator's labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude_core.config.training_config import TrainingConfig
from etude_learner.data.replay_episode import ReplayEpisode
from etude_learner.data.transitions import TransitionBatch
from etude_learner.rewards.kernel_correction import KernelRewardCorrection
from etude_learner.rewards.scene_change import SceneChangeRegressor
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.observation_encoder import ObservationEncoder

MAX_REFIT_EPISODES = 1000  # the latest, which hold more states than the kernel correction uses


class RewardRelabeler:
    """Uses the progress model's output as it is."""

    def __init__(self, encoder: ObservationEncoder[Any], config: TrainingConfig) -> None:
        self._encoder = encoder
        self._config = config

    def fit(self, episodes: Sequence[ReplayEpisode], demonstrations: Sequence[ReplayEpisode]) -> None:
        """Refit the reward to the labels of the task's practice `episodes`, of which there is at least one."""

    def make_batch(self, episode: ReplayEpisode) -> TransitionBatch:
        """Return the transitions of `episode`."""
        return episode.make_batch(episode.encode_observations(self._encoder), episode.progress, self._config)


class CorrectedRewardRelabeler(RewardRelabeler):
    """Corrects the progress by a kernel regression on the labels, and mixes in the change of the scene."""

    _encoder: LayoutEncoder

    def __init__(
        self, encoder: LayoutEncoder, config: TrainingConfig, all_demonstrations: Sequence[ReplayEpisode]
    ) -> None:
        """`all_demonstrations`, of every task, are encoded now: `encoder` must have its pretrained pose offset."""
        super().__init__(encoder, config)
        self._demo_scenes = [episode.scene for episode in all_demonstrations if episode.scene]
        self._demo_paths = [*map(self._compute_kernel_features, all_demonstrations)]
        self._correction: KernelRewardCorrection | None = None
        self._regressor: SceneChangeRegressor | None = None

    def _compute_kernel_features(self, episode: ReplayEpisode) -> Tensor:
        return self._encoder.compute_kernel_features(episode.encode_observations(self._encoder))

    def _select_demo_poses(self, episode: ReplayEpisode) -> Tensor:
        """Return the poses in the second half of each demonstration whose scene is similar to that of `episode`.

        If none is, as when only one of the two instructions has images, use all the demonstrations.
        """
        assert episode.scene
        max_distance = 2 * np.mean([np.square(scene.difference).sum() for scene in self._demo_scenes])
        similar_paths = [
            path
            for scene, path in zip(self._demo_scenes, self._demo_paths, strict=True)
            if np.square(scene.reference - episode.scene.reference).sum() <= max_distance
        ]
        paths = similar_paths or self._demo_paths
        return torch.cat([path[len(path) // 2 :, self._encoder.layout.pose] for path in paths])

    def fit(self, episodes: Sequence[ReplayEpisode], demonstrations: Sequence[ReplayEpisode]) -> None:
        labeled = [*episodes[-MAX_REFIT_EPISODES:], *demonstrations]
        if self._config.reward.kernel_correction:
            states = [(self._compute_kernel_features(one), one.trajectory.success) for one in labeled]
            self._correction = KernelRewardCorrection(states, self._select_demo_poses(episodes[0]))
        changes = [(one.scene_changes, one.trajectory.success) for one in labeled if one.scene_changes is not None]
        has_success = any(success for _, success in changes)
        self._regressor = SceneChangeRegressor(changes) if has_success and self._config.reward.scene_change else None

    def make_batch(self, episode: ReplayEpisode) -> TransitionBatch:
        observations = episode.encode_observations(self._encoder)
        progress = episode.progress
        assert progress is not None
        scene_progress = None
        if self._correction:
            kernel_features = self._encoder.compute_kernel_features(observations)
            progress = self._correction(kernel_features, torch.tensor(progress).to(observations)).cpu().numpy()
        if self._regressor and episode.scene_changes is not None:
            scene_progress = self._regressor(episode.scene_changes, episode.trajectory.success)
            progress = progress + self._regressor.progress_weight * (scene_progress - progress)
        return episode.make_batch(observations, progress, self._config, scene_progress)
