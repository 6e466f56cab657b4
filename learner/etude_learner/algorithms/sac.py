"""Soft actor-critic (arXiv 1812.05905), with n-step returns and a behavior cloning term.

It differs from the paper in two more ways. The critics' target has no entropy bonus, which would reward the arm for
not finishing. The robot runs a moving average of the actor, which oscillates less than the actor does.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from etude_core.config.training_config import SacConfig
from etude_core.nn.trainer import Trainer
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.data.transitions import TransitionBatch
from etude_policy.models.actors import Actor
from etude_policy.models.observation_encoder import ObservationEncoder

CRITIC_METRIC_NAMES = ("critic_loss", "q_value")
ACTOR_METRIC_NAMES = ("actor_loss", "bc_loss", "entropy", "temperature")


def _compute_log_probabilities(pre_tanh: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Return the log density, for each axis, of `tanh(pre_tanh)`, which was sampled with standard normal `noise`."""
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return gaussian - 2 * (math.log(2) - pre_tanh - softplus(-2 * pre_tanh))  # log(1 - tanh²), finite at any size


class SacTrainer(Trainer):
    """The updates never wait for the device, so that they can be captured as CUDA graphs."""

    critic_metrics: Tensor
    actor_metrics: Tensor

    def __init__(
        self,
        actor: Actor,
        critics: CriticEnsemble,
        config: SacConfig,
        observation_encoder: ObservationEncoder[Any] | None = None,
    ) -> None:
        """`observation_encoder` perturbs the poses of cloned transitions, and is saved in the checkpoint."""
        super().__init__()
        self.observation_encoder = observation_encoder
        self.actor = actor
        self.critics = critics
        self.config = config
        self.ema_actor = copy.deepcopy(actor).requires_grad_(False)
        device = next(actor.parameters()).device
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature), device=device))
        for name, metric_names in (("critic_metrics", CRITIC_METRIC_NAMES), ("actor_metrics", ACTOR_METRIC_NAMES)):
            self.register_buffer(name, torch.full((len(metric_names),), math.nan, device=device), persistent=False)
        is_cuda = device.type == "cuda"
        self.optimizers["critics"] = torch.optim.Adam(
            critics.online.parameters(), config.critic_learning_rate, fused=True, capturable=is_cuda
        )
        self.optimizers["actor"] = torch.optim.Adam(
            [*actor.parameters(), self.log_temperature], config.actor_learning_rate, fused=True, capturable=is_cuda
        )

    def update_critics(self, batch: TransitionBatch) -> None:
        """Take one gradient step on the temporal-difference error, and update the target network."""
        with torch.no_grad():
            next_action = self.actor.select_action(batch.next_observation, torch.randn_like(batch.action))
            next_q = self.critics.compute_target_q(batch.next_observation, batch.next_scene_progress, next_action)
            target_q = batch.reward + batch.discount * next_q
        q_values = self.critics(batch.observation, batch.scene_progress, batch.action)
        critic_loss = (q_values - target_q).square().mean()
        self.apply_gradients("critics", critic_loss)
        self.critics.update_target_network(self.config.tau)
        torch.stack([critic_loss.detach(), q_values.detach().mean()], out=self.critic_metrics)

    def update_actor(self, batch: TransitionBatch) -> None:
        """Take one gradient step on the actor and the temperature."""
        observation = batch.observation
        bc_action = batch.action
        if self.observation_encoder and self.config.pose_perturbation_std:
            std = self.config.pose_perturbation_std * (batch.bc_weight[:, None] > 0)
            observation, bc_action = self.observation_encoder.perturb_pose(observation, bc_action, std)
        mean, log_std = self.actor(observation, self.config.actor_dropout)
        noise = torch.randn_like(mean)
        # The critics know nothing about an axis that is never explored, such as a gripper, so only cloning trains it.
        is_explored = self.actor.noise_mask > 0
        pre_tanh = torch.where(is_explored, mean + noise * self.actor.noise_mask * log_std.exp(), mean.detach())
        log_probability = (is_explored * _compute_log_probabilities(pre_tanh, noise, log_std)).sum(1)
        action = self.actor.compute_velocity(observation, pre_tanh)
        q_value = self.critics(observation, batch.scene_progress, action).mean(0)

        temperature = self.log_temperature.detach().exp()
        actor_loss = (temperature * log_probability - q_value).mean()
        bc_errors = (self.actor.compute_velocity(observation, mean) - bc_action).square().sum(1)
        bc_loss = (batch.bc_weight * bc_errors).mean()
        entropy = -log_probability.detach().mean()
        temperature_loss = self.log_temperature * (entropy - self.config.target_entropy_per_axis * is_explored.sum())
        self.apply_gradients("actor", actor_loss + self.config.bc_loss_weight * bc_loss + temperature_loss)
        torch.stack([actor_loss.detach(), bc_loss.detach(), entropy, temperature], out=self.actor_metrics)

    @torch.no_grad()
    def update_ema_actor(self, update_count: int) -> None:
        """Move `ema_actor` toward `actor` by `update_count` steps of rate `actor_ema_rate`."""
        for average, parameter in zip(self.ema_actor.parameters(), self.actor.parameters(), strict=True):
            average.lerp_(parameter, 1 - (1 - self.config.actor_ema_rate) ** update_count)

    def reset_actor(self, actor: Actor) -> None:
        """Continue from the weights of `actor`, with a fresh optimizer state."""
        self.actor.load_state_dict(actor.state_dict())
        self.ema_actor.load_state_dict(actor.state_dict())
        self.optimizers["actor"].state.clear()

    def read_metrics(self) -> dict[str, float]:
        """Return the metrics of the latest updates. Those of a network that has had none are left out."""
        values = [*self.critic_metrics.tolist(), *self.actor_metrics.tolist()]
        metrics = zip((*CRITIC_METRIC_NAMES, *ACTOR_METRIC_NAMES), values, strict=True)
        return {name: value for name, value in metrics if not math.isnan(value)}
