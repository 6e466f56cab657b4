"""The velocities that the learner's code computes for a stored episode, to compare the policy server with."""

import torch

from etude_core.config.training_config import PerceptionConfig
from etude_learner.data.episode_loader import EpisodeLoader
from tests.support.trainer_factory import make_sources


@torch.no_grad()
def compute_learner_velocities(policy, episode, workspace, encoders):
    detector = policy.spec.observation_encoder.keypoint_detector
    perception = PerceptionConfig(encoder="layout")
    if detector:
        perception = PerceptionConfig(image_size_px=detector.image_size_px, crops=detector.crops)
    loader = EpisodeLoader(make_sources(encoders, workspace.root), policy.spec.robot, perception, None, None)
    (encoded,) = loader.load_episode(episode).make_replay_episodes(policy.observation_encoder)
    return policy.actor.select_action(encoded.encode_observations(policy.observation_encoder))
