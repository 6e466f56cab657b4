"""Rewards, n-step returns and cloning weights: from a trajectory to the transitions that train the networks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude_core.config.training_config import RewardConfig, SacConfig, TrainingConfig


class TransitionBatch(NamedTuple):
    """A critic's target is `reward + discount * value(next_observation)`."""

    observation: Tensor  # [batch, observation_dim]
    action: Tensor  # [batch, action_dim]
    reward: Tensor  # [batch]: the n-step return
    discount: Tensor  # [batch]: 0 only after a success, since a timeout is not a terminal state
    next_observation: Tensor  # n decisions later
    bc_weight: Tensor  # [batch]: of the action in the cloning loss
    scene_progress: Tensor  # [batch]: known only in hindsight, so it is an input of the critics alone
    next_scene_progress: Tensor

    def add_observation_noise(self, noise: Tensor) -> TransitionBatch:
        """Add the same `noise` [batch, observation_dim] to both observations, which preserves their difference."""
        return self._replace(observation=self.observation + noise, next_observation=self.next_observation + noise)


def compute_rewards(
    progress: np.ndarray | None, decision_count: int, success: bool, config: RewardConfig
) -> np.ndarray:
    """Return each decision's change in `progress` [decision_count + 1], plus a bonus for a success.

    A success counts as a progress of 1. Gains and losses cancel, so hovering earns nothing.
    """
    rewards = np.zeros(decision_count)
    if progress is not None:
        rewards = config.progress_weight * np.diff([*progress[:-1], 1.0] if success else progress)
    rewards[-1] += config.success_bonus * success
    return rewards


def relabel_interventions(
    batch: TransitionBatch, is_intervention: np.ndarray, config: TrainingConfig
) -> TransitionBatch:
    """Clone interventions, even in a failure, and not the policy's actions before one. Penalize the last of those."""
    if not is_intervention.any():
        return batch
    precedes_intervention = np.arange(len(is_intervention)) < np.flatnonzero(is_intervention)[-1]
    is_penalized = np.diff(is_intervention.astype(int), append=0) > 0
    masks = torch.tensor(np.array([is_intervention, precedes_intervention, is_penalized]), device=batch.reward.device)
    return batch._replace(
        bc_weight=torch.where(masks[0], config.sac.operator_bc_weight, batch.bc_weight * ~masks[1]),
        reward=batch.reward - config.reward.intervention_penalty * masks[2],
    )


def make_transitions(
    observations: Tensor,
    actions: np.ndarray,
    rewards: np.ndarray,
    durations: np.ndarray,
    success: bool,
    config: SacConfig,
    scene_progress: np.ndarray | None = None,
) -> TransitionBatch:
    """Return the n-step transitions of one episode, discounted by the `durations`, in chunks, that really ran.

    `observations` and `scene_progress` have one more row than `actions`, `rewards` and `durations`.
    """
    count = len(actions)
    times = np.cumsum([0, *durations])
    starts = np.arange(count)
    ends = np.minimum(starts + config.n_step, count)
    returns = [rewards[start:end] @ config.gamma ** (times[start:end] - times[start]) for start, end in enumerate(ends)]
    discounts = config.gamma ** (times[ends] - times[starts]) * ~(success & (ends == count))
    # An early success wanders before it reaches the goal, so its last actions are cloned most.
    bc_weights = success * np.maximum(config.bc_weight_decay_factor ** starts[::-1], config.min_bc_weight)
    scene_progress = np.zeros(count + 1) if scene_progress is None else scene_progress

    def to_tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=observations.device)

    return TransitionBatch(
        observation=observations[:-1],
        action=to_tensor(actions),
        reward=to_tensor(returns),
        discount=to_tensor(discounts),
        next_observation=observations[ends.tolist()],
        bc_weight=to_tensor(bc_weights),
        scene_progress=to_tensor(scene_progress[:-1]),
        next_scene_progress=to_tensor(scene_progress[ends]),
    )
