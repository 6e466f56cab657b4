"""Judges a pretrained policy before any robot time is spent: errors on held-out demonstrations, and a picture."""

import torch
from torch import Tensor

from etude_core.transport.messages import HeldOutErrors, PolicyReport
from etude_learner.data.episode_loader import FeaturizedEpisode
from etude_learner.perception.attention_plot import draw_attention
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.policy import Policy

HELD_OUT_INTERVAL = 5  # one demonstration of each task in this many is held out
MIN_DEMOS_PER_TASK = 3  # to hold one out
MAX_UPDATES = 1000


def _encode_episode(policy: Policy, episode: FeaturizedEpisode) -> tuple[Tensor, Tensor]:
    """Return the observations [decision, observation_dim] and the demonstrated velocities of `episode`."""
    encoded = next(episode.make_replay_episodes(policy.observation_encoder))
    observations = encoded.encode_observations(policy.observation_encoder)[:-1]
    return observations, torch.tensor(encoded.trajectory.velocities).to(observations)


def _train_on_subset(pretraining: OfflineTrainer, pretrained: Policy, episodes: list[FeaturizedEpisode]) -> Policy:
    """Return a new policy that is trained on `episodes` alone. It shares the fitted encoder of `pretrained`."""
    if pretrained.spec.base:
        return pretrained  # whose residual is zero
    torch.manual_seed(0)
    policy = Policy(pretrained.spec).to(pretrained.actor.action_mask.device)
    policy.observation_encoder = pretrained.observation_encoder
    trainer = pretraining.make_iql_trainer(policy)
    buffer = pretraining.demonstrations.make_buffer(policy.observation_encoder, episodes, policy.flow is not None)
    update_count = min(MAX_UPDATES, pretraining.request.steps)
    for index in range(update_count):
        pretraining.run_update(trainer, buffer, index / update_count)
    return policy


def _compute_held_out_errors(pretraining: OfflineTrainer, pretrained: Policy) -> HeldOutErrors | None:
    """The pretrained policy has seen every demonstration, so a second one is trained without the held-out ones."""
    tasks = [task for task in pretraining.demonstrations.episodes.values() if len(task) >= MIN_DEMOS_PER_TASK]
    pairs = [(task[index], task[index - 1]) for task in tasks for index in range(1, len(task), HELD_OUT_INTERVAL)]
    if not pairs:
        return None
    held_out_names = {episode.episode.header.episode for episode, _ in pairs}
    training_episodes = [
        one for one in pretraining.demonstrations.all_episodes if one.episode.header.episode not in held_out_names
    ]
    policy = _train_on_subset(pretraining, pretrained, training_episodes)
    layout = policy.observation_encoder.layout
    errors = []
    with torch.no_grad():
        for episode, other_episode in pairs:
            observations, velocities = _encode_episode(policy, episode)
            other_observations, other_velocities = _encode_episode(policy, other_episode)
            other_rows = torch.linspace(0, len(other_observations) - 1, len(observations)).round().long()
            mismatched = observations.clone()
            for part in (slice(layout.task_layout.start, layout.scene.stop), layout.visual):
                mismatched[:, part] = other_observations[other_rows, part]
            predictions = (*map(policy.actor.select_action, (observations, mismatched)), other_velocities.mean(0))
            errors.append(torch.stack([(prediction - velocities).abs() for prediction in predictions]))
    is_moved = policy.actor.action_mask > 0
    return HeldOutErrors(len(pairs), *torch.cat(errors, 1)[..., is_moved].mean((1, 2)).tolist())


def evaluate_policy(pretraining: OfflineTrainer) -> PolicyReport:
    """Report on the policy that `pretraining` has saved."""
    policy, _ = pretraining.load_trained_networks()
    keypoint_counts = {}
    if isinstance(encoder := policy.observation_encoder, KeypointEncoder):
        camera_names = [camera.name for camera in policy.spec.robot.cameras]
        keypoint_counts = dict(zip(camera_names, encoder.detector.is_active.sum((0, 2)).tolist(), strict=True))
    attention_png = draw_attention(policy, pretraining.demonstrations.all_episodes)
    return PolicyReport(_compute_held_out_errors(pretraining, policy), keypoint_counts, attention_png)
