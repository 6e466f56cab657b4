"""Selects the action chunk for one observation, with exploration and with ranking by the reachability value."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude_core.nn.reachability_value import ReachabilityValue, ValueInputs
from etude_core.noise import sample_noise_scale
from etude_core.storage.episode_store import Episode
from etude_core.transport.messages import Observation
from etude_core.vision.thumbnails import compute_pooled_features
from etude_policy.base_policies.chunk_broker import BaseActionWindow
from etude_policy.inference.active_episode import ActiveEpisode
from etude_policy.inference.trajectory_replay import select_reference_trajectory
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.observation_encoder import PerceptionInputs
from etude_policy.models.policy import Policy

CANDIDATE_CHUNK_COUNT = 8
CANDIDATE_NOISE_STD = 0.5  # as a fraction of the actor's standard deviation
TRAJECTORY_REPLAY_NOISE_STD = 0.15  # as a fraction of the maximum speed


def get_playback_chunk(recorded_episode: Episode, observation: Observation) -> np.ndarray:
    """Return the recorded actions [chunk_ticks, action_dim] from `observation.step` on, and then hold actions."""
    spec = observation.spec
    sent_actions = recorded_episode.sent_actions
    actions = sent_actions[observation.step :][: spec.chunk_ticks]
    return np.vstack(
        [actions, *[spec.action_space.get_hold_action(sent_actions[-1])] * (spec.chunk_ticks - len(actions))]
    )


@dataclass(frozen=True)
class Decision:
    """The inputs from which `policy` selects one chunk."""

    policy: Policy
    ranker: ReachabilityValue | None
    episode: ActiveEpisode
    observation: Observation
    features: np.ndarray  # [camera, dim]
    inputs: PerceptionInputs
    base_window: BaseActionWindow | None

    @torch.no_grad()
    def select_action_chunk(self) -> np.ndarray:
        """Return the actions [chunk_ticks, action_dim]. Only a practice episode explores."""
        encoder = self.policy.observation_encoder
        episode = self.episode
        static_features = encoder.encode_static_features(episode.scene, self.inputs)
        encoded = encoder(episode.scene, np.array([self.observation.state]), self._pose[None], static_features)
        if self.observation.purpose != "practice":
            return self._rank_chunks(encoded, np.zeros_like(self._pose))

        seed = self.observation.seed
        noise_scale = sample_noise_scale(seed)
        noise = noise_scale * episode.noise_process.sample()
        if isinstance(encoder, LayoutEncoder):
            if (actions := self._replay_trajectory(encoder, encoded, noise)) is not None:
                return actions
            encoded += noise_scale * self.policy.spec.observation_bias_scale * encoder.sample_observation_bias(seed)
        return self._rank_chunks(encoded, self.policy.spec.exploration_scale * noise)

    @property
    def _pose(self) -> np.ndarray:
        return np.array(self.observation.pose)

    def _compute_chunk(self, encoded: Tensor, noise: np.ndarray) -> np.ndarray:
        return self.policy.compute_action_chunk(encoded, torch.tensor(noise).to(encoded), self._pose, self.base_window)

    def _rank_chunks(self, encoded: Tensor, noise: np.ndarray) -> np.ndarray:
        """Return the chunk for `noise`, or with a ranker the best of it and some perturbed ones."""
        observation = self.observation
        if self.ranker is None or observation.purpose == "reset":
            return self._compute_chunk(encoded, noise)
        generator = np.random.default_rng([observation.seed, observation.step])
        perturbations = generator.normal(0, CANDIDATE_NOISE_STD, (CANDIDATE_CHUNK_COUNT - 1, len(noise)))
        chunks = [self._compute_chunk(encoded, one) for one in (noise, *(noise + perturbations))]
        end_poses = np.array([observation.spec.action_space.predict_pose(self._pose, chunk) for chunk in chunks])
        value_inputs = ValueInputs(
            compute_pooled_features(np.stack([self.episode.first_features, self.features])),
            np.array([observation.state]),
            self.inputs.text_embedding,
            self.episode.object_positions,
        )
        return chunks[self.ranker.select_best_action(value_inputs, end_poses - self._pose)]

    def _replay_trajectory(self, encoder: LayoutEncoder, encoded: Tensor, noise: np.ndarray) -> np.ndarray | None:
        """Return the next chunk of the episode's reference trajectory, if it has one that has not ended."""
        episode = self.episode
        spec = self.policy.spec
        if episode.replay_generation is None:
            episode.replay_generation = self.observation.generation
            episode.reference_trajectory = select_reference_trajectory(
                spec.reference_trajectories,
                spec.trajectory_replay_probability,
                encoder.compute_kernel_features(encoded)[0].cpu().numpy(),
                self.observation.seed,
            )
        if not episode.reference_trajectory or episode.replay_generation != self.observation.generation:
            return None
        relative_pose = self._pose - encoder.compute_pose_offset(episode.scene)
        velocity = episode.reference_trajectory.compute_velocity(
            episode.observation_count - 1, relative_pose, spec.robot.max_chunk_displacement
        )
        if velocity is None:
            return None
        noise = TRAJECTORY_REPLAY_NOISE_STD * spec.noise_scale * noise * self.policy.actor.noise_mask.cpu().numpy()
        velocity = np.clip(velocity + noise, -1, 1) * self.policy.actor.action_mask.cpu().numpy()
        return spec.robot.action_space.make_action_chunk(velocity, self._pose, spec.robot.chunk_ticks)
