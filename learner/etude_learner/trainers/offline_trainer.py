"""Pretraining: fits the observation encoder, and trains a first policy and its critics by IQL on demonstrations."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import get_default_config
from etude_core.errors import DamagedFileError
from etude_core.nn.trainer import STEPS_PER_CHECKPOINT, restore_training, run_training
from etude_core.transport.messages import Pretrain
from etude_core.vision.thumbnails import compute_pooled_features
from etude_learner.action_bounds import find_frozen_axes
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.algorithms.flow_bc import FlowBcTrainer
from etude_learner.algorithms.iql import IqlTrainer
from etude_learner.data.demonstrations import DemonstrationSet
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.data.replay_buffer import ReplayBuffer, sample_batch
from etude_learner.exploration_schedule import get_actor_noise_scale
from etude_learner.perception.keypoint_fitting import fit_keypoint_encoder
from etude_learner.perception.layout_fitting import fit_layout_encoder
from etude_policy.models.keypoint_detector import KeypointDetectorSpec
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.observation_encoder import ObservationEncoderSpec
from etude_policy.models.policy import Policy, PolicySpec

DETECTOR_PROGRESS_FRACTION = 0.7  # of the reported progress


def get_pretraining_config(request: Pretrain) -> TrainingConfig:
    """Return the config of `request`. One that was stored in format 1 has none, and used the layout encoder."""
    return request.config or get_default_config("small", "layout")


class OfflineTrainer:
    """Carries out one `Pretrain` request, or loads its result."""

    def __init__(self, request: Pretrain, sources: EpisodeSources, device: str) -> None:
        self.request = request
        self.config = get_pretraining_config(request)
        self.demonstrations = DemonstrationSet(request, sources, self.config, device)
        self.warnings = list(self.demonstrations.warnings)  # of missing and damaged files
        self._sources = sources
        self._device = device

    @property
    def _checkpoint_path(self) -> Path:
        return self._sources.workspace.get_model_path(f"{self.request.model}.training")

    def _make_encoder_spec(self) -> ObservationEncoderSpec:
        episodes = self.demonstrations.all_episodes
        perception = self.config.perception
        spec = ObservationEncoderSpec(0, len(episodes[0].text_embedding), tuple(self.demonstrations.episodes))
        if perception.encoder == "layout":
            return replace(
                spec,
                image_features=len(compute_pooled_features(episodes[0].load_inputs().visual[0, 0])),
                max_prompt_images=max(len(episode.instruction.images) for episode in episodes),
            )
        detector = KeypointDetectorSpec(
            image_size_px=perception.image_size_px,
            crops=perception.crops,
            keypoints_per_camera=perception.keypoints_per_camera,
            uses_resnet=bool(perception.backbone),
        )
        return replace(spec, keypoint_detector=detector, text_components=spec.text_components * (len(spec.tasks) > 1))

    def _make_policy(self) -> Policy:
        robot = self.demonstrations.robot
        episodes = [featurized.episode for featurized in self.demonstrations.all_episodes]
        spec = PolicySpec(
            encoder=self._sources.feature_cache.encoders.spec,
            robot=robot,
            observation_encoder=self._make_encoder_spec(),
            hidden_dim=self.config.policy.hidden_dim,
            noise_scale=get_actor_noise_scale(robot, self.config.perception.encoder),
            base=self.request.base,
            head=self.request.head,
            frozen_axes=find_frozen_axes(robot, episodes, self.config.policy),
        )
        torch.manual_seed(0)
        return Policy(spec).to(self._device)

    def make_iql_trainer(self, policy: Policy) -> IqlTrainer:
        """Return a trainer of `policy`, with new critics."""
        critics = CriticEnsemble(policy.actor, self.config.policy.num_critics)
        if policy.flow:
            return FlowBcTrainer(policy, policy.flow, critics, self.config)
        return IqlTrainer(policy.actor, critics, self.config, policy.observation_encoder)

    def run_update(self, trainer: IqlTrainer, buffer: ReplayBuffer, elapsed_fraction: float) -> None:
        """Update `trainer` on one batch, at the learning rate of `elapsed_fraction` of the cosine schedule."""
        config = self.config.iql
        decay = (1 - config.final_learning_rate_fraction) * (1 - math.cos(math.pi * elapsed_fraction)) / 2
        trainer.set_learning_rate(config.learning_rate * (1 - decay))
        trainer.update(sample_batch(self.config.sac.batch_size, buffer))

    def _fit_encoder(self, policy: Policy) -> Iterator[float]:
        """Yield the completed fraction from time to time."""
        encoder = policy.observation_encoder
        demonstrations = self.demonstrations
        if policy.spec.observation_encoder.text_components:
            paraphrases = [demonstrations.encode_paraphrases(task[0]) for task in demonstrations.episodes.values()]
            encoder.text_pca.fit(np.concatenate(paraphrases))
        if isinstance(encoder, LayoutEncoder):
            fit_layout_encoder(encoder, demonstrations)
        elif isinstance(encoder, KeypointEncoder):
            updates = fit_keypoint_encoder(encoder, demonstrations, policy.spec.frozen_axes, self.config.perception)
            total = self.config.perception.updates * len(policy.spec.robot.cameras)
            for count, _ in enumerate(updates, 1):
                if count % STEPS_PER_CHECKPOINT == 0:
                    yield count / total

    def run(self) -> Iterator[int]:
        """Train, resuming from any checkpoint, and save the policy. Yield the progress, up to `request.steps`."""
        request = self.request
        policy = self._make_policy()
        trainer = self.make_iql_trainer(policy)
        episode_names = request.demonstrations.episodes
        encoder_fraction = DETECTOR_PROGRESS_FRACTION * isinstance(policy.observation_encoder, KeypointEncoder)
        if not (step_count := restore_training(trainer, episode_names, self._checkpoint_path)):
            for fraction in self._fit_encoder(policy):
                yield round(request.steps * encoder_fraction * fraction)
        buffer = self.demonstrations.make_buffer(policy.observation_encoder, include_residuals=policy.flow is not None)
        steps = itertools.count(step_count)
        for step_count in run_training(
            trainer,
            lambda: self.run_update(trainer, buffer, next(steps) / request.steps),
            request.steps,
            episode_names,
            self._checkpoint_path,
        ):
            yield round(request.steps * encoder_fraction + step_count * (1 - encoder_fraction))
        policy.save(self._sources.workspace.get_model_path(request.model))

    def load_trained_networks(self) -> tuple[Policy, CriticEnsemble]:
        """Return the policy and the critics that `run` saved. If its checkpoint is lost, the critics are new."""
        path = self._sources.workspace.get_model_path(self.request.model)
        policy = Policy.load(path, self._sources.feature_cache.encoders.spec).to(self._device)
        trainer = self.make_iql_trainer(policy)
        try:
            trainer.load_checkpoint(self._checkpoint_path, Struct)
        except DamagedFileError, FileNotFoundError:
            self.warnings.append(
                f"{self._checkpoint_path} is missing or damaged, so a run with no checkpoint has untrained critics; "
                f"to pretrain them, delete {path.name} and run `etude train`."
            )
        return policy, trainer.critics
