"""Transitions in memory, on the learner's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude_learner.data.transitions import TransitionBatch


class ReplayBuffer:
    """A ring buffer with one row for each transition, so that sampling is one gather. Unwritten pages use no memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._added_count = 0
        self._rows = torch.empty(0)
        self.column_widths: list[int] = []

    def __len__(self) -> int:
        return min(self._added_count, self._capacity)

    def add_batch(self, batch: TransitionBatch) -> None:
        """Append the transitions of `batch`, and overwrite the oldest once the buffer is full."""
        rows = torch.column_stack(batch)[-self._capacity :]
        if not len(rows):
            return
        if not self._added_count:
            self._rows = rows.new_empty(self._capacity, rows.shape[1])
            self.column_widths = [column[0].numel() for column in batch]
        self._rows[(self._added_count + torch.arange(len(rows))) % self._capacity] = rows
        self._added_count += len(rows)

    def sample_rows(self, row_count: int) -> Tensor:
        """Sample `row_count` rows uniformly, with replacement."""
        return self._rows[torch.randint(len(self), (row_count,), device=self._rows.device)]


def sample_batch(
    batch_size: int, main_buffer: ReplayBuffer, other_buffers: Sequence[tuple[ReplayBuffer, float]] = ()
) -> TransitionBatch:
    """Sample the given fraction from each of `other_buffers` that is not empty, and the rest from `main_buffer`."""
    parts = [buffer.sample_rows(round(batch_size * fraction)) for buffer, fraction in other_buffers if buffer]
    rows = torch.cat([*parts, main_buffer.sample_rows(batch_size - sum(map(len, parts)))])
    observation, action, reward, discount, next_observation, *scalars = rows.split(main_buffer.column_widths, 1)
    return TransitionBatch(
        observation, action, reward[:, 0], discount[:, 0], next_observation, *(column[:, 0] for column in scalars)
    )
