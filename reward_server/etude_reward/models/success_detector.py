"""A success detector for one task, trained on the operator's labels and cross-validated on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from etude_core.storage.episode_store import Episode
from etude_core.transport.messages import MIN_LABELS, DetectorValidation, SuccessPrediction
from etude_core.vision import thumbnails

MIN_EPISODES_PER_CLASS = 8  # the classes are success and failure
MIN_COVERAGE = 0.6  # the fraction of labeled episodes that must get a prediction when held out
FOLD_COUNT = 6
MAX_FRAMES_PER_EPISODE = 24
NEGATIVE_PREFIX_FRACTION = 0.8  # this leading fraction of a successful episode is labeled negative
KERNEL_RIDGE_PENALTY = 0.1
KERNEL_BANDWIDTH = 4.0
PIXEL_WEIGHT_EXPONENT = 1.25
SCORE_MARGIN = 0.1  # the regression targets are 1 for a success's last frame and 0 for other frames
MIN_SUCCESS_THRESHOLD = 0.6  # future failures score higher than those in the training set
PIXEL_CHANGE_THRESHOLD_LEVELS = 20  # out of 255


@dataclass(frozen=True)
class LabeledEpisode:
    """An episode's thumbnails and the operator's label."""

    thumbnails: np.ndarray  # uint8 [frames, cameras, side, side, 3]
    success: bool

    @classmethod
    def from_episode(cls, episode: Episode, features: np.ndarray) -> Self:
        """Build from a labeled `episode` and its `features` [frames, cameras, feature_dim]."""
        return cls(thumbnails.extract_thumbnails(features).astype(np.uint8), episode.summary.outcome == "success")

    @property
    def training_frame_indices(self) -> list[int]:
        """The frames to train on. All are negative examples, except the last frame of a success."""
        last = len(self.thumbnails) - 1
        last_negative = int(NEGATIVE_PREFIX_FRACTION * last) if self.success else last
        return sorted(
            {
                *np.linspace(0, last_negative, MAX_FRAMES_PER_EPISODE // (1 + 2 * self.success)).astype(int).tolist(),
                last,
            }
        )


def _compute_aligned_changes(frames: np.ndarray, reference: np.ndarray) -> Tensor:
    """Return [frames, 2, pixels]: the change since the first frame, and its chroma, registered to `reference`.

    The arm's pose is not a feature: early failures end far from the goal, so it would accept every later near miss.
    """
    frames = frames.astype(np.float32)
    side = thumbnails.THUMBNAIL_SIZE_PX
    # Without this check, the shift of an unchanged scene would be estimated from noise.
    has_moved = abs(reference - frames[0]).max((1, 2, 3)) > PIXEL_CHANGE_THRESHOLD_LEVELS
    shifts = thumbnails.estimate_shift(reference, frames[0]).reshape(-1, 2) * has_moved[:, None]
    transforms = [np.column_stack([np.eye(2), -side * shift]) for shift in shifts]
    aligned = [
        [
            cv2.GaussianBlur(cv2.warpAffine(image, transform, (side, side)), (0, 0), 1)[::2, ::2]
            for image, transform in pairs
        ]
        for pairs in (zip(frame, transforms, strict=True) for frame in frames - frames[0])
    ]
    change = torch.tensor(np.array(aligned))
    return torch.stack([change, change - change.mean(-1, keepdim=True)], 1).flatten(2)


class _KernelRidgeRegression:
    """Kernel ridge regression on pixels, each weighted by how well it separates the two classes."""

    def __init__(self, features: Tensor, is_success: Tensor) -> None:
        within_class_variance = features[is_success].var(0) + features[~is_success].var(0)
        mean_difference = (features[is_success].mean(0) - features[~is_success].mean(0)).abs()
        weights = (
            mean_difference / (within_class_variance + 0.05 * within_class_variance.mean(1, keepdim=True) + 1e-9)
        ) ** PIXEL_WEIGHT_EXPONENT
        self._feature_scales = weights * ((features * weights).var(0).sum(1, keepdim=True) + 1e-20).rsqrt()
        self._training_features = (features * self._feature_scales).flatten(1)
        self._dual_coefficients = torch.linalg.solve(
            self._compute_kernel(features) + KERNEL_RIDGE_PENALTY * torch.eye(len(features)), is_success.float()
        )

    def _compute_kernel(self, features: Tensor) -> Tensor:
        return (
            -torch.cdist((features * self._feature_scales).flatten(1), self._training_features).square()
            / KERNEL_BANDWIDTH
        ).exp()

    def __call__(self, features: Tensor) -> Tensor:
        return self._compute_kernel(features) @ self._dual_coefficients


class SuccessDetector:
    """Classifies an episode from its frames' highest score. Use it only if `validation.is_validated`."""

    def __init__(self, episodes: Sequence[LabeledEpisode]) -> None:
        episodes = sorted(episodes, key=lambda episode: episode.success)  # stratifies the folds
        is_success = torch.tensor([episode.success for episode in episodes], dtype=torch.bool)
        self.validation = DetectorValidation(int(is_success.sum()), int((~is_success).sum()), 0.0, is_validated=False)
        if (
            len(episodes) < MIN_LABELS
            or min(self.validation.success_count, self.validation.failure_count) < MIN_EPISODES_PER_CLASS
        ):
            return
        self._reference_thumbnails = episodes[0].thumbnails[0].astype(np.float32)
        episode_features = [
            _compute_aligned_changes(episode.thumbnails[episode.training_frame_indices], self._reference_thumbnails)
            for episode in episodes
        ]
        frame_counts = torch.tensor([len(features) for features in episode_features])
        frame_features = torch.cat(episode_features)
        folds = (torch.arange(len(episode_features)) % FOLD_COUNT).repeat_interleave(frame_counts)
        is_positive = torch.zeros(len(frame_features), dtype=torch.bool).index_put_(
            (frame_counts.cumsum(0) - 1,), is_success
        )
        self._regression = _KernelRidgeRegression(frame_features, is_positive)
        held_out_scores = torch.zeros(len(frame_features))
        for fold in range(FOLD_COUNT):
            held_out_scores[folds == fold] = _KernelRidgeRegression(
                frame_features[folds != fold], is_positive[folds != fold]
            )(frame_features[folds == fold])

        max_scores = torch.stack([scores.max() for scores in held_out_scores.split(frame_counts.tolist())])
        highest_failure = float(max_scores[~is_success].max())
        lowest_success = float(max_scores[is_success].min())
        self._success_threshold = max(
            highest_failure + SCORE_MARGIN, (highest_failure + lowest_success) / 2, MIN_SUCCESS_THRESHOLD
        )
        self._failure_threshold = min(lowest_success - SCORE_MARGIN, self._success_threshold)
        coverage = float(
            ((max_scores >= self._success_threshold) | (max_scores < self._failure_threshold)).float().mean()
        )
        self.validation = DetectorValidation(
            self.validation.success_count,
            self.validation.failure_count,
            coverage,
            is_validated=coverage >= MIN_COVERAGE,
        )

    def compute_max_score(self, thumbnails: np.ndarray) -> float:
        """Return the highest score of `thumbnails` [frames, cameras, side, side, 3].

        The first of them must be the episode's first frame.
        """
        return float(self._regression(_compute_aligned_changes(thumbnails, self._reference_thumbnails)).max())

    def predict_outcome(self, max_score: float) -> SuccessPrediction:
        """Predict the outcome of an episode that ends now, with `max_score` as its highest score."""
        if max_score >= self._success_threshold:
            return "success"
        return "failure" if max_score < self._failure_threshold else "unsure"
