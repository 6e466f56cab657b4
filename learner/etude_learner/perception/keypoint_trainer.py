"""Trains the keypoint detector by self-training: it labels frames by tracking, and then learns from those labels."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from etude_core.config.training_config import PerceptionConfig
from etude_core.errors import EtudeError
from etude_core.schema.encoder_spec import PretrainedModelSpec
from etude_learner.perception.augmentation import CROP_CELLS, add_occluders, jitter_colors, sample_crops
from etude_learner.perception.object_discovery import MAX_DISCOVERY_EPISODES, discover_objects
from etude_learner.perception.tracking import label_static_points, track_points
from etude_policy.models.keypoint_detector import (
    FRAME_BATCH_SIZE,
    HeatmapNetwork,
    KeypointDetector,
    convert_frames,
    locate_peaks,
)

ROUND_COUNT = 6  # of tracking and training
WARMUP_FRACTION = 0.1
FINE_TUNING_LEARNING_RATE_FRACTION = 0.1
MIN_KNOWN_POINT_CONFIDENCE = 0.9


class Video(NamedTuple):
    """The preprocessed frames of one episode."""

    task_index: int
    frames: np.ndarray  # uint8 [frame, camera, size, size, 3]
    is_tracked: bool = True  # if False, only the frames in which a point has not moved are labeled


def load_backbone(detector: KeypointDetector, backbone: str) -> None:
    """Initialize each camera's trunk from the ResNet-18 checkpoint `backbone`, a hub name or a directory."""
    try:
        tensors = load_file(PretrainedModelSpec(backbone).fetch_file("model.safetensors"))
    except (OSError, SafetensorError) as error:
        raise EtudeError(f"perception.backbone is {backbone!r}, which has no readable model.safetensors.") from error
    for network in detector.networks:
        trunk = network.get_submodule("trunk")
        try:
            trunk.load_state_dict({name: tensors[name] for name in trunk.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise EtudeError(f"perception.backbone is {backbone!r}, which is not a ResNet-18 of timm.") from error


def compute_heatmap_loss(heatmaps: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `heatmaps` [batch, point, cells, cells] over the `labels` that are not NaN.

    A label [2] in [-1, 1] is spread bilinearly over its four nearest cells. The mass that falls outside the heatmap
    goes to a class for "not visible", whose logit is 0.
    """
    cell_count = heatmaps.shape[-1]
    coordinates = (labels.nan_to_num() + 1) * cell_count / 2 - 0.5
    x_weights, y_weights = (1 - (torch.arange(cell_count).to(labels) - coordinates[..., None]).abs()).relu().unbind(2)
    targets = (y_weights[..., None] * x_weights[..., None, :]).flatten(2)
    logits = heatmaps.flatten(2)
    losses = torch.nn.functional.softplus(logits.logsumexp(2)) - (targets * logits).sum(2)
    is_labeled = labels[..., 0].isfinite()
    return (losses * is_labeled).sum() / is_labeled.sum()


class _CameraTrainer:
    """Trains the heatmap network of one camera."""

    def __init__(
        self, detector: KeypointDetector, camera_index: int, videos: Sequence[Video], config: PerceptionConfig
    ) -> None:
        network = detector.networks[camera_index]
        assert isinstance(network, HeatmapNetwork)
        self._network = network
        self._is_active = detector.is_active[:, camera_index]
        self._device = self._is_active.device
        self._config = config
        self._task_indices = [video.task_index for video in videos]
        self._is_tracked = [video.is_tracked for video in videos]
        self._videos = [video.frames[:, camera_index] for video in videos]
        self._static_labels: dict[int, Tensor] = {}  # by video index

    @torch.no_grad()
    def _compute_heatmaps(self, frames: np.ndarray, task_index: int) -> Tensor:
        batches = torch.tensor(frames).split(FRAME_BATCH_SIZE)
        return torch.cat([self._network(convert_frames(one.to(self._device)))[:, task_index].cpu() for one in batches])

    def label_first_frames(self, task_index: int, allow_discovery: bool) -> None:
        """Locate the task's active keypoints. With `allow_discovery`, assign new objects to its free ones."""
        indices = [index for index, task in enumerate(self._task_indices) if task == task_index]
        first_frames = np.array([self._videos[index][0] for index in indices])
        known_count = int(self._is_active[task_index].sum())
        peaks = locate_peaks(self._compute_heatmaps(first_frames, task_index)).numpy()
        positions = np.where(peaks[..., 2:] > MIN_KNOWN_POINT_CONFIDENCE, peaks[..., :2], np.nan)
        positions[:, known_count:] = np.nan
        latest = np.s_[-MAX_DISCOVERY_EPISODES:]
        last_frames = np.array([self._videos[index][-1] for index in indices[latest]])
        free_count = (positions.shape[1] - known_count) * allow_discovery
        discovered = discover_objects(first_frames[latest], last_frames, positions[latest, :known_count], free_count)
        active_count = known_count + discovered.shape[1]
        positions[latest, known_count:active_count] = discovered
        self._is_active[task_index, :active_count] = True
        for index, first_positions in zip(indices, positions, strict=True):
            self._static_labels[index] = label_static_points(self._videos[index], first_positions)

    def _label_video(self, index: int, uses_tracking: bool) -> Tensor:
        if not (uses_tracking and self._is_tracked[index]):
            return self._static_labels[index]
        task_index = self._task_indices[index]
        labels = track_points(self._compute_heatmaps(self._videos[index], task_index), self._static_labels[index])
        return labels.masked_fill(~self._is_active[task_index, :, None].cpu(), math.nan)

    def run_updates(
        self, update_count: int, learning_rate: float, round_count: int, is_trained: bool
    ) -> Iterator[None]:
        """Yield after each of `update_count` updates. The frames are labeled again before each of the rounds."""
        if not self._is_active.any():
            return
        frames = torch.from_numpy(np.concatenate(self._videos)).to(self._device)
        task_indices = torch.tensor(np.repeat(self._task_indices, [*map(len, self._videos)]), device=self._device)
        optimizer = torch.optim.AdamW(self._network.parameters(), learning_rate, fused=True)
        for steps in np.array_split(np.arange(update_count), round_count):
            labels = torch.cat([self._label_video(index, is_trained) for index in range(len(self._videos))])
            labels = labels.to(self._device)
            labeled_rows = labels[..., 0].isfinite().any(1).nonzero()[:, 0]
            if not len(labeled_rows):
                return
            self._network.train()
            for fraction in (steps + 0.5) / update_count:
                factor = min(fraction / WARMUP_FRACTION, (1 + math.cos(math.pi * fraction)) / 2)
                optimizer.param_groups[0]["lr"] = learning_rate * factor
                rows = labeled_rows[torch.randint(len(labeled_rows), (self._config.batch_size,), device=self._device)]
                optimizer.zero_grad()
                self._compute_loss(frames[rows], labels[rows], task_indices[rows]).backward()
                optimizer.step()
                yield
            self._network.eval()
            is_trained = True

    def _compute_loss(self, frames: Tensor, labels: Tensor, task_indices: Tensor) -> Tensor:
        crop_size_px = CROP_CELLS * self._network.trunk.stride_px
        crops, labels = add_occluders(*sample_crops(convert_frames(frames), labels, crop_size_px, self._config))
        heatmaps = self._network(jitter_colors(crops, self._config))
        return compute_heatmap_loss(heatmaps[torch.arange(len(crops)), task_indices], labels)


def train_detector(
    detector: KeypointDetector,
    videos: Sequence[Video],
    config: PerceptionConfig,
    is_fine_tuning: bool = False,
    allow_discovery: bool = True,
) -> Iterator[None]:
    """Discover objects in `videos` and train `detector` to locate them. Yield after each update."""
    for camera_index in range(len(detector.networks)):
        trainer = _CameraTrainer(detector, camera_index, videos, config)
        active_count = int(detector.is_active.sum())
        for task_index in sorted({video.task_index for video in videos}):
            trainer.label_first_frames(task_index, allow_discovery)
        if is_fine_tuning and detector.is_active.sum() == active_count:
            learning_rate = FINE_TUNING_LEARNING_RATE_FRACTION * config.learning_rate
            yield from trainer.run_updates(config.online_updates, learning_rate, 1, is_trained=True)
        else:
            yield from trainer.run_updates(config.updates, config.learning_rate, ROUND_COUNT, is_fine_tuning)
