"""Trains the reachability value on successful episodes, with PRTS's two contrastive losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude_core.nn.reachability_value import (
    CHANGE_PCA_DIM,
    SCENE_PCA_DIM,
    TEXT_PCA_DIM,
    ReachabilitySpec,
    ReachabilityValue,
    ValueInputs,
)
from etude_core.nn.trainer import Trainer
from etude_core.schema.encoder_spec import EncoderSpec
from etude_reward.training.learning_rate_schedule import apply_learning_rate_decay

BATCH_SIZE = 192
LEARNING_RATE = 2e-3
# Input noise prevents overfitting to a few episodes.
IMAGE_NOISE_STD = 0.7
PROPRIO_NOISE_STD = 0.05
TEXT_NOISE_STD = 0.4
REACHABILITY_MARGIN_NATS = 1.0  # below the lowest initial values of the successful episodes


@dataclass(frozen=True)
class SuccessfulEpisode:
    """One training episode of the reachability value."""

    value_inputs: ValueInputs
    paraphrase_embeddings: np.ndarray  # [paraphrases, text_dim]
    task_key: str  # equal only for the same text and the same images


def compute_contrastive_losses(values: Tensor, is_same_task: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the state-to-goal and goal-to-state InfoNCE losses.

    `values` and `is_same_task` are [goals, states]. State i belongs to goal i, and any further goals are negatives. The
    first loss separates tasks. The second makes a goal prefer its task's states in proportion to `weights` [states],
    which is what makes the value increase with progress.
    """
    state_count = values.shape[1]
    false_negatives = is_same_task & ~torch.eye(*values.shape, dtype=torch.bool, device=values.device)
    state_to_goal_loss = -(weights * values.masked_fill(false_negatives, -math.inf).log_softmax(0).diagonal()).mean()
    targets = is_same_task[:state_count] * weights
    goal_to_state_loss = -(targets / targets.sum(1, keepdim=True) * values[:state_count].log_softmax(1)).sum(1).mean()
    return state_to_goal_loss, goal_to_state_loss


def make_reachability_model(
    successes: list[SuccessfulEpisode], action_dim: int, encoder_spec: EncoderSpec
) -> ReachabilityValue:
    """Return an untrained model that is sized for `successes`."""
    value_inputs = [success.value_inputs for success in successes]
    first = value_inputs[0]
    spec = ReachabilitySpec(
        encoder=encoder_spec,
        image_features=first.pooled_features[0].size,
        text_features=len(first.text_embedding),
        state_dim=first.states.shape[1],
        action_dim=action_dim,
        camera_count=first.pooled_features.shape[1],
        prompt_image_count=max(
            0 if inputs.object_positions is None else len(inputs.object_positions) for inputs in value_inputs
        ),
        typical_decision_count=float(np.mean([len(inputs.pooled_features) - 1 for inputs in value_inputs])),
    )
    return ReachabilityValue(spec)


class ReachabilityTrainer(Trainer):
    """Trains a `ReachabilityValue`. `negative_embeddings` are instructions that match no episode."""

    step_count: Tensor

    def __init__(
        self,
        model: ReachabilityValue,
        successes: list[SuccessfulEpisode],
        total_steps: int,
        negative_embeddings: Sequence[np.ndarray] = (),
    ) -> None:
        super().__init__()
        self.model = model
        self._total_steps = total_steps
        self._value_inputs = [success.value_inputs for success in successes]
        displacements = [
            np.diff(inputs.states, axis=0, append=inputs.states[-1:])[:, : model.spec.action_dim]
            for inputs in self._value_inputs
        ]
        self._fit_input_normalization(successes, displacements, negative_embeddings)
        self._state_actions = torch.cat(
            [
                model.make_state_action_inputs(
                    inputs.pooled_features[0], inputs.pooled_features, inputs.states, displacement
                )
                for inputs, displacement in zip(self._value_inputs, displacements, strict=True)
            ]
        )
        tasks = sorted({success.task_key for success in successes})
        max_paraphrase_count = max(len(success.paraphrase_embeddings) for success in successes)
        goals = [
            [
                model.make_goal_inputs(
                    success.paraphrase_embeddings[i % len(success.paraphrase_embeddings)],
                    success.value_inputs.object_positions,
                )
                for i in range(max_paraphrase_count)
            ]
            for success in successes
        ]
        self._goals = torch.stack([*map(torch.stack, goals)])
        self._negative_goals = [model.make_goal_inputs(embedding, None)[None] for embedding in negative_embeddings]
        rows = [
            (index, tasks.index(success.task_key), remaining_decisions)
            for index, success in enumerate(successes)
            for remaining_decisions in reversed(range(len(success.value_inputs.pooled_features)))
        ]
        # [states, 3]: each state's episode index, task index and remaining decisions.
        self._sample_metadata = torch.tensor(rows, device=self._state_actions.device)
        self.register_buffer("step_count", torch.tensor(0))
        self.optimizers["model"] = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)

    def _fit_input_normalization(
        self,
        successes: list[SuccessfulEpisode],
        state_deltas: list[np.ndarray],
        negative_embeddings: Sequence[np.ndarray],
    ) -> None:
        model = self.model
        value_inputs = self._value_inputs
        changes = np.concatenate(
            [
                (inputs.pooled_features - inputs.pooled_features[0]).reshape(len(inputs.pooled_features), -1)
                for inputs in value_inputs
            ]
        )
        model.change_pca.fit(changes)
        model.scene_pca.fit(np.array([inputs.pooled_features[0].ravel() for inputs in value_inputs]), changes)
        model.text_pca.fit(np.vstack([*(success.paraphrase_embeddings for success in successes), *negative_embeddings]))
        proprio = np.hstack([np.concatenate([inputs.states for inputs in value_inputs]), np.concatenate(state_deltas)])
        model.proprio_statistics.copy_(
            torch.tensor(np.array([proprio.mean(0), proprio.std(0) + 0.05 * np.median(proprio.std(0)) + 1e-6]))
        )

    def update(self) -> None:
        """Run one gradient step on `BATCH_SIZE` sampled states."""
        model = self.model
        device = self._state_actions.device
        sample_indices = torch.randint(len(self._sample_metadata), (BATCH_SIZE,), device=device)
        episodes, tasks, remaining_decisions = self._sample_metadata[sample_indices].T
        state_actions = self._state_actions[sample_indices]
        goals = self._goals[episodes, torch.randint(self._goals.shape[1], (BATCH_SIZE,), device=device)]
        goals = torch.cat([goals, *self._negative_goals])
        goals[:, :TEXT_PCA_DIM] += TEXT_NOISE_STD * torch.randn_like(goals[:, :TEXT_PCA_DIM])
        noise = torch.randn_like(state_actions[:, :-1])
        noise[:, : CHANGE_PCA_DIM + SCENE_PCA_DIM] *= IMAGE_NOISE_STD / PROPRIO_NOISE_STD
        state_actions[:, :-1] += PROPRIO_NOISE_STD * noise
        # Drop the action from half the batch, to also train a state value.
        state_actions[::2, -model.spec.action_dim - 1 :] = 0
        is_same_task = torch.nn.functional.pad(tasks[:, None] == tasks, (0, 0, 0, len(self._negative_goals)))
        state_to_goal_loss, goal_to_state_loss = compute_contrastive_losses(
            model(goals, state_actions), is_same_task, (model.log_discount * remaining_decisions).exp()
        )
        apply_learning_rate_decay(self.optimizers["model"], LEARNING_RATE, int(self.step_count), self._total_steps)
        self.apply_gradients("model", state_to_goal_loss + goal_to_state_loss)
        self.step_count += 1

    @torch.no_grad()
    def _compute_negative_goal_midpoint(self) -> float:
        """Return the midpoint between the states' mean values under their own goals and under other goals.

        It caps the threshold, since new scene layouts score lower than the training ones.
        """
        values = self.model(torch.cat([self._goals[:, 0], *self._negative_goals]), self._state_actions)
        _, tasks, remaining_decisions = self._sample_metadata.T
        is_own_goal = torch.nn.functional.pad(
            tasks[remaining_decisions == 0, None] == tasks, (0, 0, 0, len(self._negative_goals))
        )
        return math.inf if is_own_goal.all() else float(values[is_own_goal].mean() + values[~is_own_goal].mean()) / 2

    def calibrate_model(self) -> ReachabilityValue:
        """Set the model's `value_range` and `value_threshold` from the training episodes, and return it."""
        initial_values, final_values = np.array(
            [self.model.compute_values(inputs)[[0, -1]] for inputs in self._value_inputs]
        ).T
        self.model.value_range.fill_(max(float(np.median(final_values - initial_values)), 0.1))
        self.model.value_threshold.fill_(
            min(
                float(np.quantile(initial_values, 0.05)) - REACHABILITY_MARGIN_NATS,
                self._compute_negative_goal_midpoint(),
            )
        )
        return self.model
