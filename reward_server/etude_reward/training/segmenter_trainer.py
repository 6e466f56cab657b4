"""Trains the arm segmenter without labels: two frames of an episode differ where the arm is in either."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from etude_core.nn.arm_segmenter import ArmSegmenter
from etude_core.nn.trainer import Trainer
from etude_reward.training.learning_rate_schedule import apply_learning_rate_decay

PAIRS_PER_BATCH = 8
LEARNING_RATE = 1e-2  # initial
PIXEL_CHANGE_THRESHOLD_LEVELS = 12  # out of 255
ARM_PIXEL_MATCH_PROBABILITY = 0.5  # that a pixel looks unchanged although the arm covers it in both frames


class SegmenterTrainer(Trainer):
    """Trains an `ArmSegmenter` to predict which pixels differ between two frames."""

    step_count: Tensor

    def __init__(self, model: ArmSegmenter, videos: Sequence[np.ndarray], total_steps: int) -> None:
        """Each of `videos` is one camera's thumbnails, uint8 [frames, side, side, 3], with at least two frames."""
        super().__init__()
        self.model = model
        self._videos = videos
        self._total_steps = total_steps
        self.register_buffer("step_count", torch.tensor(0))
        self.optimizers["model"] = torch.optim.Adam(model.parameters())

    def update(self) -> None:
        """Run one gradient step on `PAIRS_PER_BATCH` sampled frame pairs."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        videos = (self._videos[index] for index in rng.integers(len(self._videos), size=PAIRS_PER_BATCH).tolist())
        pairs = np.array([rng.choice(video, 2, replace=False) for video in videos], np.float32)
        first_mask, second_mask = self.model(pairs).sigmoid().unbind(1)
        is_different = torch.tensor(abs(pairs[:, 0] - pairs[:, 1]).max(-1) > PIXEL_CHANGE_THRESHOLD_LEVELS).to(
            first_mask
        )
        # The floor of 0.002 accounts for moving objects.
        difference_probability = 0.002 + 0.99 * (
            first_mask + second_mask - (1 + ARM_PIXEL_MATCH_PROBABILITY) * first_mask * second_mask
        )
        apply_learning_rate_decay(self.optimizers["model"], LEARNING_RATE, int(self.step_count), self._total_steps)
        self.apply_gradients("model", binary_cross_entropy(difference_probability, is_different))
        self.step_count += 1
