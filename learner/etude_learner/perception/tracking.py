"""Extends the keypoint labels of an episode's first frame to its other frames."""

import cv2
import numpy as np
import torch
from torch import Tensor

from etude_policy.models.keypoint_detector import get_cell_centers, locate_peaks

PATCH_SIZE_FRACTION = 0.07  # of the frame's side
MAX_PATCH_CHANGE = 0.3  # of the patch's standard deviation
SEARCH_RADIUS = 0.25  # in coordinates in which the frame spans [-1, 1]
MAX_LOST_FRAMES = 3
MIN_TRACKING_CONFIDENCE = 0.3
MIN_DETECTION_CONFIDENCE = 0.95


def label_static_points(frames: np.ndarray, first_positions: np.ndarray) -> Tensor:
    """Label each point in those `frames` [frame, size, size, 3] in which the patch around it is as in the first.

    `first_positions` [point, 2] are in [-1, 1]. Return [frame, point, 2], with NaN where the position is unknown.
    """
    size_px = frames.shape[1]
    patch_size = 2 * (round(PATCH_SIZE_FRACTION * size_px),)
    labels = np.full((len(frames), *first_positions.shape), np.nan, np.float32)
    for index in np.flatnonzero(np.isfinite(first_positions[:, 0])):
        center = ((first_positions[index] + 1) * size_px / 2 - 0.5).tolist()
        patches = np.array([cv2.getRectSubPix(frame, patch_size, center) for frame in frames], np.float32)
        changes = np.sqrt(np.square(patches - patches[0]).mean((1, 2, 3)))
        labels[changes < MAX_PATCH_CHANGE * patches[0].std((0, 1)).mean() + 1, index] = first_positions[index]
    return torch.from_numpy(labels)


def track_points(heatmaps: Tensor, static_labels: Tensor) -> Tensor:
    """Fill the unknown entries of `static_labels` [frame, point, 2] by following peaks from frame to frame.

    `heatmaps` are logits [frame, point, cells, cells]. A lost point is found again by a confident detection in two
    consecutive frames.
    """
    detections = locate_peaks(heatmaps)
    is_confident = detections[..., 2] > MIN_DETECTION_CONFIDENCE
    is_stable = is_confident[1:] & is_confident[:-1] & (detections[..., :2].diff(dim=0).norm(dim=-1) < SEARCH_RADIUS)
    centers = get_cell_centers(heatmaps.shape[-1], heatmaps.device)
    labels = static_labels.clone()
    last_positions = labels[0]
    lost_frame_counts = MAX_LOST_FRAMES * last_positions[:, 0].isnan()
    for index in range(1, len(labels)):
        nearby = locate_peaks(heatmaps[index], (centers - last_positions[:, None]).norm(dim=-1) < SEARCH_RADIUS)
        is_tracked = (nearby[:, 2] > MIN_TRACKING_CONFIDENCE) & (lost_frame_counts < MAX_LOST_FRAMES)
        positions = torch.where(is_tracked[:, None], nearby, detections[index])[:, :2]
        is_new = (is_tracked | is_stable[index - 1]) & labels[index, :, 0].isnan()
        labels[index, is_new] = positions[is_new]
        is_lost = labels[index, :, 0].isnan()
        last_positions = torch.where(is_lost[:, None], last_positions, labels[index])
        lost_frame_counts = (lost_frame_counts + 1) * is_lost
    return labels
