"""A one-dimensional chain whose true distances to the goal are known, for checking the reachability value."""

import numpy as np
import torch

from etude_core.config.training_config import RewardConfig
from etude_core.nn.reachability_value import ValueInputs
from etude_core.schema.encoder_spec import EncoderSpec
from etude_reward.training.pipeline import VALUE_UPDATE_RATIO
from etude_reward.training.reachability_trainer import ReachabilityTrainer, SuccessfulEpisode, make_reachability_model

CHAIN_STEPS = 10  # from the center to either end


def estimate_chain_distances() -> tuple[np.ndarray, np.ndarray]:
    """Train a value on two tasks, each of which moves from the center to its own end.

    Return the remaining steps at each state: as estimated [2, CHAIN_STEPS + 1], and the true ones [CHAIN_STEPS + 1].
    """
    torch.manual_seed(0)
    remaining_steps = np.arange(CHAIN_STEPS, -1, -1)
    episodes = []
    for direction, text_embedding in zip((-1, 1), np.eye(2, dtype=np.float32), strict=True):
        inputs = ValueInputs(
            pooled_features=np.zeros((CHAIN_STEPS + 1, 1, 2), np.float32),
            states=direction * (CHAIN_STEPS - remaining_steps)[:, None] / CHAIN_STEPS,
            text_embedding=text_embedding,
            object_positions=None,
        )
        episodes.append(SuccessfulEpisode(inputs, text_embedding[None], task_key=str(direction)))
    model = make_reachability_model(episodes, action_dim=1, encoder_spec=EncoderSpec("int8"))
    update_count = VALUE_UPDATE_RATIO * RewardConfig().updates
    trainer = ReachabilityTrainer(model, episodes, update_count)
    for _ in range(update_count):
        trainer.update()
    values = np.array([model.compute_values(episode.value_inputs) for episode in episodes])
    return (values - values[:, -1:]) / model.log_discount, remaining_steps
