"""The replay of one task's practice. Its transitions are made again as the encoder and the reward are refitted."""

import math

import torch

from etude_core.config.training_config import TrainingConfig
from etude_learner.data.replay_buffer import ReplayBuffer, sample_batch
from etude_learner.data.replay_episode import ReplayEpisode
from etude_learner.data.transitions import TransitionBatch
from etude_learner.rewards.relabeler import RewardRelabeler

REFIT_GROWTH_FACTOR = 1.1  # of the episode count between two refits, so that their cost per episode is constant
MAX_REFIT_INTERVAL_EPISODES = 100
BC_HALF_WEIGHT_SUCCESSES = 8  # the number of successes at which the weight of cloning them has halved
MIN_SELF_IMITATION_WEIGHT = 0.1


def compute_last_refit_count(episode_count: int) -> int:
    """Return the episode count, at most `episode_count`, at which the latest refit is due."""
    count = 1
    while (
        next_count := min(math.ceil(count * REFIT_GROWTH_FACTOR), count + MAX_REFIT_INTERVAL_EPISODES)
    ) <= episode_count:
        count = next_count
    return count


class OnlineReplay:
    """Holds the task's demonstrations and its latest practice episodes, and samples batches from them."""

    def __init__(
        self,
        demonstrations: list[ReplayEpisode],
        relabeler: RewardRelabeler,
        config: TrainingConfig,
        pretraining_buffer: ReplayBuffer | None = None,
    ) -> None:
        """`pretraining_buffer` holds the demonstrations of every task, as pretraining saw them."""
        self.demonstrations = demonstrations
        self.episodes: list[ReplayEpisode] = []
        self.evicted_episode_count = 0
        self._relabeler = relabeler
        self._config = config
        self._pretraining_buffer = pretraining_buffer or ReplayBuffer(1)
        self._transition_count = 0
        self._fitted_episode_count = 0
        self._self_imitation_weight = 1.0
        self._clear_buffers()

    def _clear_buffers(self) -> None:
        capacity = self._config.replay.capacity
        self._online_buffer = ReplayBuffer(capacity)
        self._imitation_buffer = ReplayBuffer(capacity)  # the successes and the interventions
        self._demo_buffer = ReplayBuffer(capacity)
        self._buffered_episode_count = 0

    @property
    def episode_count(self) -> int:
        """Of all practice episodes, including the evicted."""
        return self.evicted_episode_count + len(self.episodes)

    def add_episode(self, episode: ReplayEpisode) -> None:
        """Append `episode`, and evict the oldest episodes that the capacity no longer holds."""
        self.episodes.append(episode)
        self._transition_count += len(episode.trajectory.durations)
        while self._transition_count - len(self.episodes[0].trajectory.durations) >= self._config.replay.capacity:
            self._transition_count -= len(self.episodes.pop(0).trajectory.durations)
            self.evicted_episode_count += 1

    def replace_episodes(self, demonstrations: list[ReplayEpisode], episodes: list[ReplayEpisode]) -> None:
        """Swap in the same demonstrations and episodes, encoded again."""
        self.demonstrations = demonstrations
        self.episodes = episodes
        self._fitted_episode_count = 0

    def update_buffers(self) -> None:
        """Add the new episodes' transitions, or make them all again if a refit is due.

        The result depends on the encoder and the episodes alone, however the run was interrupted and resumed.
        """
        if (fitted_count := compute_last_refit_count(self.episode_count)) != self._fitted_episode_count:
            self._fitted_episode_count = fitted_count
            self._refit(self.episodes[: max(1, fitted_count - self.evicted_episode_count)])
        for episode in self.episodes[max(0, self._buffered_episode_count - self.evicted_episode_count) :]:
            batch = self._relabeler.make_batch(episode)
            is_intervention = torch.tensor(episode.trajectory.is_intervention, device=batch.bc_weight.device)
            batch = batch._replace(
                bc_weight=torch.where(is_intervention, 1, self._self_imitation_weight) * batch.bc_weight
            )
            self._online_buffer.add_batch(batch)
            self._imitation_buffer.add_batch(TransitionBatch(*(column[batch.bc_weight > 0] for column in batch)))
        self._buffered_episode_count = self.episode_count

    def _refit(self, episodes: list[ReplayEpisode]) -> None:
        # Cloning recovers a rare success, but once successes are common it only preserves their detours. Successes
        # that follow demonstrations have few detours.
        success_count = 0 if self.demonstrations else sum(episode.trajectory.success for episode in episodes)
        weight = 1 / (1 + (success_count / BC_HALF_WEIGHT_SUCCESSES) ** 2)
        self._self_imitation_weight = max(MIN_SELF_IMITATION_WEIGHT, weight)
        self._relabeler.fit(episodes, self.demonstrations)
        self._clear_buffers()
        for batch in map(self._relabeler.make_batch, self.demonstrations):
            bc_weight = torch.full_like(batch.bc_weight, self._config.sac.operator_bc_weight)
            self._demo_buffer.add_batch(batch._replace(bc_weight=bc_weight))

    def sample_batch(self) -> TransitionBatch:
        """Sample a batch with the fractions that `ReplayConfig` gives."""
        config = self._config.replay
        other_buffers = [
            (self._imitation_buffer, config.success_fraction),
            (self._demo_buffer, config.success_fraction),
            (self._pretraining_buffer, config.demo_fraction),
        ]
        return sample_batch(self._config.sac.batch_size, self._online_buffer, other_buffers)
