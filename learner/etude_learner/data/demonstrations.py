"""The demonstrations of a pretraining request, loaded for its policy."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from etude_core.config.training_config import TrainingConfig
from etude_core.errors import EtudeError
from etude_core.storage.episode_store import Episode
from etude_core.transport.messages import Pretrain
from etude_learner.action_bounds import NEW_TASK_RANGE_MARGIN_FRACTION, compute_action_bounds
from etude_learner.data.episode_loader import EpisodeLoader, EpisodeSources, FeaturizedEpisode
from etude_learner.data.replay_buffer import ReplayBuffer
from etude_learner.data.replay_episode import ReplayEpisode
from etude_learner.data.trajectory import compute_chunk_residuals
from etude_policy.base_policies.action_cache import BaseActionCache
from etude_policy.models.observation_encoder import ObservationEncoder
from etude_policy.models.policy import Policy

MAX_DEMO_TRANSITIONS = 200_000
MAX_DEMOS_WITH_PHASES = 50  # with more, the frames of the decisions are enough


class DemonstrationSet:
    """`episodes` holds them by task digest. A demonstration with two instructions appears under both."""

    def __init__(self, request: Pretrain, sources: EpisodeSources, config: TrainingConfig, device: str) -> None:
        self._request = request
        self._sources = sources
        self._config = config
        self.warnings: list[str] = []  # one for each demonstration that is skipped
        model_path = sources.workspace.get_model_path(request.model)
        stored_episodes = self._load_stored_episodes(allow_missing=model_path.exists())
        period_s = config.decision_period_s
        self.robot = compute_action_bounds(stored_episodes, decision_period_s=period_s)
        if self.warnings:  # the actions must keep the scale that the trained policy has
            self.robot = Policy.load(model_path, sources.feature_cache.encoders.spec).spec.robot
        self.new_task_robot = compute_action_bounds(stored_episodes, NEW_TASK_RANGE_MARGIN_FRACTION, period_s)
        camera_names = [camera.name for camera in self.robot.cameras]
        for name in config.perception.crops.keys() - map(str.lower, camera_names):
            raise EtudeError(f"perception.crops.{name} names no camera; the cameras are {', '.join(camera_names)}.")

        base_cache = BaseActionCache(sources.workspace, request.base, self.robot, device) if request.base else None
        self._base_action_cache = base_cache
        self.episodes: dict[str, list[FeaturizedEpisode]] = defaultdict(list)
        loader = self.make_loader()
        allow_phases = len(stored_episodes) <= MAX_DEMOS_WITH_PHASES
        try:
            for episode in stored_episodes:
                for instruction in episode.summary.instructions:
                    if featurized := loader.load_episode(episode, instruction, allow_phases):
                        self.episodes[instruction.task_digest].append(featurized)
        finally:
            if base_cache:
                base_cache.frozen_policy.close()  # the policy server runs its own copy
        self.episodes = dict(self.episodes)
        if not self.episodes:
            raise EtudeError("The policy needs at least one labelled demonstration.")

    def _load_stored_episodes(self, allow_missing: bool) -> list[Episode]:
        """Load the request's demonstrations. With `allow_missing`, skip those that are deleted or damaged."""
        store = self._sources.workspace.episodes
        episodes = []
        for name in self._request.demonstrations.episodes:
            if allow_missing and (damage := store.find_damage(name)):
                cause = damage if store.has_episode(name) else "it is no longer in the workspace."
                self.warnings.append(f"Practice does not replay demonstration {name}: {cause}")
            else:
                episodes.append(store.load(name))
        if self.warnings and not episodes:
            raise EtudeError("Every demonstration of this policy is deleted or damaged; run `etude train`.")
        return episodes

    def make_loader(self, is_new_task: bool = False) -> EpisodeLoader:
        """Return a loader for the same policy. With `is_new_task`, it has the wider bounds of `new_task_robot`."""
        robot = self.new_task_robot if is_new_task else self.robot
        return EpisodeLoader(
            self._sources, robot, self._config.perception, self._request.reward, self._base_action_cache
        )

    @property
    def all_episodes(self) -> list[FeaturizedEpisode]:
        return [episode for episodes in self.episodes.values() for episode in episodes]

    def stack_proprio(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the states [sample, state_dim] and the poses [sample, action_dim] of all the observations."""
        trajectories = [view.trajectory for episode in self.all_episodes for view in episode.views]
        return np.concatenate([one.states for one in trajectories]), np.concatenate([one.poses for one in trajectories])

    def encode_paraphrases(self, episode: FeaturizedEpisode) -> list[np.ndarray]:
        """Return the text embeddings of the episode's instruction and of its paraphrases."""
        texts = self._request.demonstrations.get_instruction_texts(episode.instruction)
        return [*map(self._sources.feature_cache.encoders.encode_text, texts)]

    def encode_task(self, encoder: ObservationEncoder[Any], task_digest: str) -> list[ReplayEpisode]:
        """Return every trajectory of that task's demonstrations, encoded by `encoder`."""
        return [one for episode in self.episodes.get(task_digest, []) for one in episode.make_replay_episodes(encoder)]

    def make_buffer(
        self,
        encoder: ObservationEncoder[Any],
        episodes: Iterable[FeaturizedEpisode] | None = None,
        include_residuals: bool = False,
    ) -> ReplayBuffer:
        """Return the transitions of `episodes`, by default all, under each paraphrase of their instructions.

        With `include_residuals`, each action is followed by its chunk's residuals, which a flow head clones.
        """
        buffer = ReplayBuffer(MAX_DEMO_TRANSITIONS)
        for episode in self.all_episodes if episodes is None else episodes:
            text_embeddings = self.encode_paraphrases(episode)
            for (trajectory, rows), encoded in zip(episode.views, episode.make_replay_episodes(encoder), strict=True):
                batch = encoded.make_batch(encoded.encode_observations(encoder), encoded.progress, self._config)
                if include_residuals:
                    steps = [episode.ticks[row].step for row in rows[:-1]]
                    residuals = compute_chunk_residuals(episode.episode, self.robot, steps, trajectory.poses[:-1])
                    batch = batch._replace(
                        action=torch.cat([batch.action, torch.tensor(residuals).to(batch.action)], 1)
                    )
                for text_embedding in text_embeddings:
                    observation = encoder.replace_instruction(batch.observation, text_embedding)
                    next_observation = encoder.replace_instruction(batch.next_observation, text_embedding)
                    buffer.add_batch(batch._replace(observation=observation, next_observation=next_observation))
        return buffer
