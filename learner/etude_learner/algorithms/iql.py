"""Implicit Q-learning (arXiv 2110.06169), which never evaluates an action outside the data."""

from typing import Any

import torch

from etude_core.config.training_config import TrainingConfig
from etude_core.nn.trainer import Trainer
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.data.transitions import TransitionBatch
from etude_policy.models.actors import Actor, make_mlp
from etude_policy.models.observation_encoder import ObservationEncoder

MAX_ADVANTAGE_WEIGHT = 100.0


class IqlTrainer(Trainer):
    """Trains a value network, the critics and the actor. A residual actor is left at zero."""

    def __init__(
        self,
        actor: Actor,
        critics: CriticEnsemble,
        config: TrainingConfig,
        observation_encoder: ObservationEncoder[Any] | None = None,
    ) -> None:
        """`observation_encoder` adds input noise and perturbs poses, and is saved in the checkpoint."""
        super().__init__()
        self.observation_encoder = observation_encoder
        self.actor = actor
        self.critics = critics
        self.config = config
        self.value = make_mlp(actor.observation_dim, actor.hidden_dim, 1).to(next(actor.parameters()).device)
        parameters = [*actor.parameters(), *critics.online.parameters(), *self.value.parameters()]
        self.optimizers["all"] = torch.optim.AdamW(
            parameters, config.iql.learning_rate, weight_decay=config.iql.weight_decay, fused=True
        )

    def update(self, batch: TransitionBatch) -> None:
        """Take one gradient step on the sum of the expectile, temporal-difference and weighted cloning losses."""
        config = self.config
        bc_observation = batch.observation
        bc_action = batch.action
        if encoder := self.observation_encoder:
            batch = batch.add_observation_noise(encoder.sample_offline_noise(len(batch.action)))
            bc_observation, bc_action = encoder.perturb_pose(
                batch.observation, batch.action, config.sac.pose_perturbation_std
            )
        with torch.no_grad():
            target_q = batch.reward + batch.discount * self.value(batch.next_observation)[:, 0]
        q_value = self.critics.compute_target_q(batch.observation, batch.scene_progress, batch.action)
        advantage = q_value - self.value(batch.observation)[:, 0]

        loss = torch.where(advantage > 0, config.iql.expectile, 1 - config.iql.expectile) * advantage.square()
        loss = loss + (self.critics(batch.observation, batch.scene_progress, batch.action) - target_q).square().sum(0)
        if self.actor.is_pretrained:
            weight = (config.iql.awr_beta * advantage.detach()).exp().clamp(max=MAX_ADVANTAGE_WEIGHT)
            mean, _ = self.actor(bc_observation, config.sac.actor_dropout)
            loss = loss + weight * (mean.tanh() - bc_action).square().sum(1)
        self.apply_gradients("all", loss.mean())
        self.critics.update_target_network(config.sac.tau)
