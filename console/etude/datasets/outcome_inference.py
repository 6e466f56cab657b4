"""Derives an episode's outcome from its success flags or from a sparse reward."""

import numpy as np

from etude.datasets.lerobot_reader import EpisodeRows
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome

REWARD_SOURCE = "the sparse reward"
FINAL_ROW_COUNT = 3  # recorders differ by a row or two in where they put the terminal reward


def find_success_reward(reward_values: set[float]) -> float | None:
    """Return the reward that marks a success, given a dataset's distinct rewards. None if it is dense or constant."""
    is_binary = len(reward_values) == 2 and min(reward_values) == 0
    is_signed = len(reward_values) > 1 and reward_values <= {-1, 0, 1}
    return max(reward_values) if is_binary or is_signed else None


def infer_outcome(episode_index: int, rows: EpisodeRows, success_reward: float | None) -> tuple[Outcome, str | None]:
    """Return the episode's outcome and the name of its source, or ("unlabelled", None) if it records none.

    An episode that reaches `success_reward` and later loses it is unlabelled. Flags that disagree raise `EtudeError`.
    """
    if len(set(rows.success_flags.values())) > 1:
        flags = ", ".join(f"{name} is {str(flag).lower()}" for name, flag in rows.success_flags.items())
        raise EtudeError(f"Episode {episode_index} has conflicting outcomes ({flags}); pass --label.")
    for name, is_success in rows.success_flags.items():
        return "success" if is_success else "failure", name
    if success_reward is None or rows.rewards is None or np.isnan(rows.rewards).all():
        return "unlabelled", None
    is_rewarded = rows.rewards == success_reward
    if rows.rewards[-1] < 0 or not is_rewarded.any():
        return "failure", REWARD_SOURCE
    return "success" if is_rewarded[-FINAL_ROW_COUNT:].any() else "unlabelled", REWARD_SOURCE
