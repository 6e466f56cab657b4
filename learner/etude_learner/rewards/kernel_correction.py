"""A Nadaraya-Watson regression of progress on the operator's labels, with the progress model as its prior."""

import torch
from torch import Tensor

PRIOR_WEIGHT = 3.0  # in labeled states
SUCCESS_WEIGHT = 3.0  # of a success's state; that of a failure's is at most 1
MAX_EFFECTIVE_FAILURES = 8  # before any success, more failures share this weight, or no state would stay attractive
MAX_LABELED_STATES = 4000
DEMO_POSE_BANDWIDTH = 2.0  # in the units of the kernel features
MIN_PRIOR_FRACTION = 0.35  # that no number of failures removes; with a flat reward, the arm drifts away
PRIOR_CUTOFF_SUCCESSES = 3  # at which the prior has vanished


class KernelRewardCorrection:
    """Near a success's state, progress is the elapsed fraction of that episode. Near a failure's, it is low.

    Elsewhere it is the prior, so a state that only looks promising loses value as it is tried in vain. The progress
    model rewards any large change, so the prior applies only near demonstrated poses, and only until the task has
    successes.
    """

    def __init__(self, episodes: list[tuple[Tensor, bool]], demo_poses: Tensor) -> None:
        """`episodes` are kernel features [observation, dim] and whether the episode succeeded, oldest first.

        `demo_poses` [sample, action_dim] are the leading kernel features of demonstrations.
        """
        states = torch.cat([features for features, _ in episodes])
        labels = torch.cat([torch.linspace(0, float(success), len(features)) for features, success in episodes])
        success_count = sum(success for _, success in episodes)
        self._prior_confidence = max(0.0, 1 - success_count / PRIOR_CUTOFF_SUCCESSES)
        capped_fraction = MAX_EFFECTIVE_FAILURES / max(MAX_EFFECTIVE_FAILURES, len(episodes) - success_count)
        failure_weight = 1 - self._prior_confidence * (1 - capped_fraction)
        weights = torch.cat(
            [
                torch.full((len(features),), SUCCESS_WEIGHT if success else failure_weight)
                for features, success in episodes
            ]
        )
        self._labeled_states = states[-MAX_LABELED_STATES:]
        self._weighted_labels = torch.column_stack([weights * labels, weights])[-MAX_LABELED_STATES:].to(states)
        self._demo_poses = demo_poses

    def __call__(self, kernel_features: Tensor, model_progress: Tensor) -> Tensor:
        """Return the corrected progress [observation] for `kernel_features` [observation, dim]."""
        poses = kernel_features[:, : self._demo_poses.shape[1]]
        demo_distances = torch.cdist(poses, self._demo_poses).amin(1) / DEMO_POSE_BANDWIDTH
        prior = self._prior_confidence * (1 + model_progress) / 2 * (-0.5 * demo_distances.square()).exp()
        kernel = (-0.5 * torch.cdist(kernel_features, self._labeled_states).square()).exp()
        label_sums, weight_sums = (kernel @ self._weighted_labels).T
        return (prior * (PRIOR_WEIGHT + MIN_PRIOR_FRACTION * weight_sums) + label_sums) / (PRIOR_WEIGHT + weight_sums)
