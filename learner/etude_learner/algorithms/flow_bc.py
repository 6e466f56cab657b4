"""Behavior cloning of whole chunks by the flow head, beside IQL's critics."""

import torch

from etude_core.config.training_config import TrainingConfig
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.algorithms.iql import IqlTrainer
from etude_learner.data.transitions import TransitionBatch
from etude_policy.models.flow_head import FlowHead
from etude_policy.models.policy import Policy


class FlowBcTrainer(IqlTrainer):
    """Adds the flow-matching loss to IQL."""

    def __init__(self, policy: Policy, flow: FlowHead, critics: CriticEnsemble, config: TrainingConfig) -> None:
        super().__init__(policy.actor, critics, config, policy.observation_encoder)
        self.flow = flow
        self._observation_encoder = policy.observation_encoder
        self.optimizers["flow"] = torch.optim.Adam(flow.parameters(), config.iql.learning_rate, fused=True)

    def update(self, batch: TransitionBatch) -> None:
        """Take one step of each optimizer. Each action in `batch` is a velocity followed by its chunk's residuals."""
        velocity, residuals = batch.action.tensor_split([self.actor.action_dim], 1)
        super().update(batch._replace(action=velocity))
        encoder = self._observation_encoder
        observation = batch.observation + encoder.sample_offline_noise(len(velocity))
        observation, velocity = encoder.perturb_pose(observation, velocity, self.config.sac.pose_perturbation_std)
        self.apply_gradients("flow", self.flow.compute_loss(observation, torch.cat([velocity, residuals], 1)).mean())
