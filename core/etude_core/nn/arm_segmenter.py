"""Segments the arm from the scene, so that a reward can depend on object motion and ignore arm motion."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from etude_core.nn.modules import CheckpointedModule, ModuleSpec
from etude_core.vision import thumbnails

ARM_LOGIT_THRESHOLD = -3.0  # a probability of 5%: a false negative does more harm than a false positive
MIN_CHANGE_LEVEL = 5  # a smaller pixel difference, out of 255, has weight 0
FULL_CHANGE_LEVEL = 30  # a larger one has weight 1
FRAME_BATCH_SIZE = 32


class ArmSegmenter(CheckpointedModule[ModuleSpec]):
    """A small convolutional network that classifies each thumbnail pixel as arm or scene."""

    spec_type = ModuleSpec

    def __init__(self, spec: ModuleSpec, width: int = 8) -> None:
        super().__init__(spec)
        self.fine = nn.Conv2d(3, width, 3, padding=1)
        self.coarse = nn.Sequential(
            nn.Conv2d(width, 2 * width, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(2 * width, 2 * width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(2 * width, width, 1),
        )
        self.head = nn.Conv2d(width, 1, 3, padding=1)
        nn.init.constant_(self.get_parameter("head.bias"), -2)

    def forward(self, thumbnails: np.ndarray) -> Tensor:
        """Map `thumbnails` [..., side, side, 3] in [0, 255] to arm logits [..., side, side]."""
        pixels = torch.tensor(thumbnails).to(self.head.weight).flatten(0, -4).permute(0, 3, 1, 2)
        fine = self.fine((pixels - 100) / 50).relu()
        logits: Tensor = self.head((fine + interpolate(self.coarse(fine), scale_factor=4, mode="bilinear")).relu())
        return logits.reshape(thumbnails.shape[:-1])

    @torch.no_grad()
    def _iter_masked_differences(self, features: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each frame's difference from the first unoccluded values.

        An occluded pixel keeps its last difference.
        """
        reference = np.array(np.nan, np.float32)
        change = np.zeros((), np.float32)
        for start in range(0, len(features), FRAME_BATCH_SIZE):
            arm_logits = self(frames := thumbnails.extract_thumbnails(features[start : start + FRAME_BATCH_SIZE]))
            # The reference uses a dilated mask: an arm pixel in it would count as a change for the whole episode.
            is_scene = (
                (torch.stack([arm_logits, max_pool2d(arm_logits, 3, 1, 1)], 1) < ARM_LOGIT_THRESHOLD)
                .cpu()
                .numpy()[..., None]
            )
            for frame, (is_visible, is_clear_of_arm) in zip(frames, is_scene, strict=True):
                reference = np.where(np.isnan(reference) & is_clear_of_arm, frame, reference)
                yield (change := np.where(is_visible & ~np.isnan(reference), frame - reference, change))

    def compute_scene_changes(self, features: np.ndarray) -> np.ndarray:
        """Return the arm-masked change since the first frame, for `features` [frames, cameras, feature_dim].

        The result is float16 [frames, cameras, side / 2, side / 2, 3] in [-1, 1].
        """

        def normalize_change(change: np.ndarray) -> np.ndarray:
            magnitude = np.maximum.reduce([*abs(np.moveaxis(change, -1, 0))])[..., None]
            return thumbnails.downsample_by_two(
                change
                * ((magnitude - MIN_CHANGE_LEVEL) / (FULL_CHANGE_LEVEL - MIN_CHANGE_LEVEL)).clip(0, 1)
                / np.maximum(magnitude, 1)
            )

        return np.array([*map(normalize_change, self._iter_masked_differences(features))], np.float16)
