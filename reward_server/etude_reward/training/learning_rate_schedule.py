"""The learning-rate schedule that the reward trainers share."""

import torch


def apply_learning_rate_decay(
    optimizer: torch.optim.Optimizer, initial_rate: float, step_count: int, total_steps: int
) -> None:
    """Set the learning rate: `initial_rate` for the first half of `total_steps`, then a linear decay to zero."""
    optimizer.param_groups[0]["lr"] = initial_rate * min(1, 2 - 2 * step_count / total_steps)
