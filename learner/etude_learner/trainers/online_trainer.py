"""One run of online learning: its replay, its updates and its checkpoint."""

import contextlib
import copy
import dataclasses
import logging
import time
import zlib
from typing import Self

import torch
from msgspec import Struct

from etude_core.errors import DamagedFileError, EtudeError
from etude_core.nn.modules import get_state_arrays, load_state_arrays
from etude_core.storage.episode_store import format_damage_warning
from etude_core.transport.messages import OpenRun, PolicyUpdate
from etude_learner.action_bounds import find_frozen_axes
from etude_learner.algorithms.cuda_graph import CudaGraphUpdate
from etude_learner.algorithms.sac import SacTrainer
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.data.online_replay import OnlineReplay
from etude_learner.data.replay_episode import ReplayEpisode
from etude_learner.exploration_schedule import get_bc_loss_scale, schedule_exploration
from etude_learner.perception.keypoint_fitting import (
    FINE_TUNING_EPISODE_COUNT,
    fine_tune_keypoint_encoder,
    is_fine_tuning_due,
)
from etude_learner.perception.layout_fitting import adapt_layout_encoder
from etude_learner.rewards.relabeler import CorrectedRewardRelabeler, RewardRelabeler
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.run_checkpoints import RunCheckpoints
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.policy import Policy

logger = logging.getLogger(__name__)


class _TrainerState(Struct):
    episodes: list[str]  # that have had their updates
    updates: int = 0
    version: int = 0


class OnlineTrainer:
    """Improves a copy of the pretrained policy on one task. `resume` is the usual way to make one."""

    def __init__(self, request: OpenRun, sources: EpisodeSources, device: str) -> None:
        """Load the pretrained networks and the demonstrations."""
        pretraining = OfflineTrainer(request.pretraining, sources, device)
        self._request = request
        self._workspace = sources.workspace
        self._device = device
        self._config = config = request.config or pretraining.config
        self._demonstrations = pretraining.demonstrations
        self._task_digest = request.instruction.task_digest
        self._task_demonstrations = self._demonstrations.episodes.get(self._task_digest, [])
        is_new_task = not self._task_demonstrations and not request.pretraining.base
        self._loader = self._demonstrations.make_loader(is_new_task)

        self.policy, critics = pretraining.load_trained_networks()
        robot = self._demonstrations.new_task_robot if is_new_task else self.policy.spec.robot
        task_frozen_axes = find_frozen_axes(robot, [one.episode for one in self._task_demonstrations], config.policy)
        frozen_axes = tuple(sorted({*self.policy.spec.frozen_axes, *task_frozen_axes}))
        self.policy.update_spec(
            robot=robot, frozen_axes=frozen_axes, gripper_noise_scale=config.exploration.gripper_scale
        )
        self._encoder = self.policy.observation_encoder
        self.sac = SacTrainer(self.policy.actor, critics, config.sac, self._encoder)
        self.policy.actor = self.sac.ema_actor
        self._update_critics = CudaGraphUpdate(self.sac.update_critics)
        self._update_actor = CudaGraphUpdate(self.sac.update_actor)
        self.replay = self._make_replay()

        self._state = _TrainerState([])
        self._loaded_episode_names: set[str] = set()
        self._environment_step_count = 0.0
        self._metrics: dict[str, float] = {}
        self._run_directory = self._workspace.get_run_directory(request.run)
        self._checkpoints = RunCheckpoints(self.sac, self._workspace.get_checkpoint_path(request.run))
        self._warnings = pretraining.warnings
        self._replay_directory = self._run_directory / "memories"

    def _make_replay(self) -> OnlineReplay:
        encoder = self._encoder
        demonstrations = self._demonstrations
        relabeler = RewardRelabeler(encoder, self._config)
        if not isinstance(encoder, LayoutEncoder):
            return OnlineReplay([], relabeler, self._config)
        encoded = {
            task_digest: demonstrations.encode_task(encoder, task_digest) for task_digest in demonstrations.episodes
        }
        if self._request.pretraining.reward:
            all_demonstrations = [episode for episodes in encoded.values() for episode in episodes]
            relabeler = CorrectedRewardRelabeler(encoder, self._config, all_demonstrations)
        return OnlineReplay(
            encoded.get(self._task_digest, []), relabeler, self._config, demonstrations.make_buffer(encoder)
        )

    @classmethod
    def resume(cls, request: OpenRun, sources: EpisodeSources, device: str) -> Self:
        """Restore the run's checkpoint and replay, apply a rollback, and train on the episodes that are new to it."""
        trainer = cls(request, sources, device)
        trainer._restore_networks()
        trainer._restore_replay()
        for episode_name in request.episodes:
            trainer.train_on_episode(episode_name)
        return trainer

    def _restore_networks(self) -> None:
        actor = copy.deepcopy(self.policy.actor)  # version 0
        self._restore_checkpoint()
        if (version := self._request.restart_from) is not None:
            if version:
                path = self._workspace.get_version_path(self._request.run, version)
                actor = Policy.load(path, self.policy.spec.encoder).actor
            self.sac.reset_actor(actor)
            self._save_next_version()

    def _restore_checkpoint(self) -> None:
        """Restore the latest intact checkpoint, or else the policy of the latest intact version.

        A recovered run continues with a new version number, so that no stored version is overwritten.
        """
        state = self._checkpoints.load_latest(_TrainerState)
        self._state = state or self._state
        problems = self._checkpoints.problems
        versions = [version for version in self._workspace.list_versions(self._request.run) if version]
        if not problems and (state or not versions):
            return
        if state:
            source = f"the previous checkpoint, of version {state.version}"
        else:
            source = f"version {self._restore_latest_version(versions)}, with the pretrained critics"
        cause = " ".join(problems) or f"{self._run_directory} has no checkpoint."
        self._warnings.append(f"{cause} Learning resumes from {source}.")
        if versions:
            self._state.version = max(self._state.version, versions[-1]) + 1
        self._checkpoints.save(self._state)

    def _restore_latest_version(self, versions: list[int]) -> int:
        """Load the actor and the encoder of the latest intact one of `versions`. Return it, or 0 if there is none."""
        for version in reversed(versions):
            with contextlib.suppress(DamagedFileError):
                path = self._workspace.get_version_path(self._request.run, version)
                policy = Policy.load(path, self.policy.spec.encoder)
                load_state_arrays(self._encoder, get_state_arrays(policy.observation_encoder))
                self.sac.reset_actor(policy.actor)
                return version
        return 0

    def _restore_replay(self) -> None:
        """Load the latest episodes that fit in replay, whichever robot they are from."""
        if isinstance(self._encoder, KeypointEncoder):  # whose detector is now the checkpoint's
            self.replay.replace_episodes(self._demonstrations.encode_task(self._encoder, self._task_digest), [])
        episodes: list[ReplayEpisode] = []
        free_capacity = self._config.replay.capacity
        unread_names = list(self._state.episodes)
        while unread_names and free_capacity > 0:
            if episode := self._load_replay_episode(unread_names.pop()):
                episodes.append(episode)
                free_capacity -= len(episode.trajectory.durations)
        self._loaded_episode_names.update(unread_names)
        self.replay.evicted_episode_count = len(unread_names)
        for episode in reversed(episodes):
            self._add_replay_episode(episode)
        if episodes:
            self.replay.update_buffers()

    def _load_replay_episode(self, name: str) -> ReplayEpisode | None:
        """Return an episode that has had its updates, with its present label, unless it has left the workspace."""
        try:
            summary = self._workspace.episodes.read_summary(name)
        except EtudeError:
            return None
        if not summary.is_labeled:
            return None
        if summary.is_reinstructed and summary.start.instruction.task_digest != self._task_digest:
            return None
        with contextlib.suppress(FileNotFoundError, EtudeError):
            return ReplayEpisode.load(self._replay_directory, name, summary.outcome == "success", self._device)
        return self._build_replay_episode(name)

    def _build_replay_episode(self, name: str) -> ReplayEpisode | None:
        """Encode and store the episode `name`. Return None if it cannot be trained on, with a warning if damaged."""
        try:
            return self._encode_replay_episode(name)
        except EtudeError:  # which may be the reward server's, so its type does not show the cause
            if not self._workspace.episodes.has_episode(name):
                raise
            if (damage := self._workspace.episodes.find_damage(name)) is None:
                raise
            self._warnings.append(format_damage_warning(name, damage))
            return None

    def _encode_replay_episode(self, name: str) -> ReplayEpisode | None:
        if (featurized := self._loader.load_episode(self._workspace.episodes.load(name))) is None:
            return None
        if isinstance(self._encoder, LayoutEncoder) and not self._encoder.has_reference_frame(self._task_digest):
            self._encoder.set_reference_frame(self._task_digest, featurized.load_inputs().visual[0])
        (episode,) = featurized.make_replay_episodes(self._encoder)
        episode.save(self._replay_directory)
        return episode

    def _add_replay_episode(self, episode: ReplayEpisode) -> None:
        self.replay.add_episode(episode)
        self._loaded_episode_names.add(episode.name)
        self._environment_step_count += episode.trajectory.durations.sum() * self.policy.spec.robot.chunk_ticks

    def train_on_episode(self, name: str) -> None:
        """Add that episode to replay, and run `utd_ratio` updates for each of its decisions unless it has had them."""
        if name in self._loaded_episode_names or (episode := self._build_replay_episode(name)) is None:
            return
        self._add_replay_episode(episode)
        if name not in self._state.episodes:
            torch.manual_seed(zlib.crc32(f"{self._request.seed} {self._state.updates}".encode()))
            self._adapt_encoder()
            self._run_updates(self._config.sac.utd_ratio * len(episode.trajectory.durations))
            self._state.episodes.append(name)
            self._save_next_version()

    def _adapt_encoder(self) -> None:
        if isinstance(self._encoder, LayoutEncoder):
            adapt_layout_encoder(self._encoder, self.replay)
        elif isinstance(self._encoder, KeypointEncoder) and is_fine_tuning_due(
            self.replay.episode_count, self._config.perception
        ):
            self._fine_tune_keypoints(self._encoder)

    def _fine_tune_keypoints(self, encoder: KeypointEncoder) -> None:
        """Fine-tune the detector, and encode replay again. An episode whose files are gone keeps its keypoints."""
        featurized_episodes = {}
        for episode in self.replay.episodes:
            with contextlib.suppress(EtudeError, OSError):
                if featurized := self._loader.load_episode(
                    self._workspace.episodes.load(episode.name), is_scored=False
                ):
                    featurized.load_inputs()  # raises if the frames are neither cached nor decodable
                    featurized_episodes[episode.name] = featurized
        latest = list(featurized_episodes.values())[-FINE_TUNING_EPISODE_COUNT:]
        episode_count = self.replay.episode_count
        fine_tune_keypoint_encoder(encoder, self._task_demonstrations, latest, episode_count, self._config.perception)
        episodes = []
        for episode in self.replay.episodes:
            if featurized := featurized_episodes.get(episode.name):
                with contextlib.suppress(EtudeError, OSError):
                    (encoded,) = featurized.make_replay_episodes(encoder)
                    episode = dataclasses.replace(episode, static_features=encoded.static_features)
                    episode.save(self._replay_directory)
            episodes.append(episode)
        self.replay.replace_episodes(self._demonstrations.encode_task(encoder, self._task_digest), episodes)
        logger.info("Fine-tuned the keypoint detector after %d episodes", episode_count)

    def _compute_bc_factor(self) -> float:
        """Return the factor of the cloning weights. It starts high, since a new critic's gradients are unreliable."""
        config = self._config.sac
        annealing = 1 + (config.initial_bc_factor - 1) * 0.5 ** (self._state.updates / config.bc_half_life_updates)
        return annealing * get_bc_loss_scale(self.policy.spec.robot, self._config.perception.encoder)

    def run_update(self, update_index: int) -> None:
        """Update the critics on one batch, and the actor too if it is due at `update_index`."""
        config = self._config.sac
        batch = self.replay.sample_batch().add_observation_noise(self._encoder.sample_online_noise(config.batch_size))
        self._update_critics(batch)
        if self._environment_step_count > config.warmup_steps and update_index % config.actor_update_interval == 0:
            self._update_actor(batch._replace(bc_weight=self._compute_bc_factor() * batch.bc_weight))

    def _run_updates(self, update_count: int) -> None:
        self.replay.update_buffers()
        start_time = time.perf_counter()
        for update_index in range(update_count):
            self.run_update(update_index)
        self.sac.update_ema_actor(update_count)
        self._state.updates += update_count
        self._metrics = self.sac.read_metrics()  # which waits for the device, so it precedes the timing
        self._metrics["updates_per_second"] = update_count / (time.perf_counter() - start_time)

    def _save_next_version(self) -> None:
        self._state.version += 1
        self._checkpoints.save(self._state)

    def publish_policy(self) -> PolicyUpdate:
        """Save the policy, with the exploration that is due. Metrics and warnings are returned once."""
        version = self._state.version
        self.policy.update_spec(version=version)
        schedule_exploration(self.policy, self.replay.demonstrations, self.replay.episodes, self._config.exploration)
        path = self._run_directory / "policy.safetensors"
        if self._request.keep_versions:
            path = self._workspace.get_version_path(self._request.run, version)
        self.policy.save(path)
        metrics, self._metrics = self._metrics, {}
        warnings, self._warnings = self._warnings, []
        policy_path = str(path.relative_to(self._workspace.root))
        return PolicyUpdate(policy_path, version, self._state.updates, metrics, warnings)
