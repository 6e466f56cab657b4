"""The layout encoder in traceable operations.

`LayoutEncoder` computes partly in numpy and OpenCV, which cannot be traced, so those steps are restated here in torch.
Their linear parts are taken from the originals as matrices, and a test compares the actions of the two.
"""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from etude_core.nn.modules import PcaProjection
from etude_core.vision import thumbnails
from etude_core.vision.thumbnails import THUMBNAIL_SIZE_PX
from etude_policy.models.layout_encoder import LAYOUT_SCALE, MAX_LAYOUT_COMPONENT, LayoutEncoder
from etude_policy.models.observation_encoder import PerceptionInputs


def make_constant(values: object) -> Tensor:
    """Return `values` as a float32 tensor."""
    return torch.tensor(np.array(values), dtype=torch.float32)


def _apply_projection(projection: PcaProjection, values: Tensor) -> Tensor:
    return (values.flatten() - projection.mean) @ projection.axes


class _ThumbnailOps:
    """The functions of `etude_core.vision.thumbnails`, on thumbnails [camera, 3, size, size]."""

    def __init__(self, image_size_px: int) -> None:
        size = THUMBNAIL_SIZE_PX
        resize_matrix = cv2.resize(np.eye(image_size_px), (image_size_px, size), interpolation=cv2.INTER_AREA)
        smoothing_matrix = cv2.GaussianBlur(np.eye(size), (1, 0), 0.7)
        self._resize_matrix = make_constant(resize_matrix)
        self._pooling_matrix = make_constant(thumbnails.POOLING_MATRIX)
        self._smoothing_matrix = make_constant(smoothing_matrix)
        self._gradient_matrix = make_constant(np.gradient(smoothing_matrix, axis=0))
        self._shifts = make_constant(np.arange(size) / size - 0.5)

    def make_thumbnails(self, images: Tensor) -> Tensor:
        return (self._resize_matrix @ images.float().permute(0, 3, 1, 2) @ self._resize_matrix.T + 0.5).floor()

    def pool_thumbnails(self, images: Tensor) -> Tensor:
        return (self._pooling_matrix @ images @ self._pooling_matrix.T).flatten(1) / 4

    def estimate_shift(self, before: Tensor, after: Tensor) -> Tensor:
        """Return the shift [2] between two thumbnails [3, size, size] of one camera."""
        images = torch.stack([before, after])
        gradient = self._gradient_matrix
        smoothing = self._smoothing_matrix
        edges = torch.cat([gradient @ images @ smoothing.T, smoothing @ images @ gradient.T], 1)
        magnitudes = edges.norm(dim=1, keepdim=True)
        change_weights = ((edges[0] - edges[1]).norm(dim=0, keepdim=True) / (magnitudes.sum(0) + 1)).clamp(max=1)
        edges_before, edges_after = edges * change_weights / (magnitudes + 2).sqrt()
        half_size = THUMBNAIL_SIZE_PX // 2
        wrapped = nn.functional.pad(edges_after[None], (half_size, half_size - 1) * 2, "circular")
        correlation = nn.functional.conv2d(wrapped, edges_before[None])[0, 0]
        peak = (correlation - 0.8 * correlation.max()).relu()
        return torch.stack([peak.sum(0) @ self._shifts, peak.sum(1) @ self._shifts]) / (peak.sum() + 1e-9)


class LayoutGraph(nn.Module):
    """The encoder for one task, which must have a reference frame."""

    def __init__(
        self, encoder: LayoutEncoder, image_size_px: int, task_digest: str, text_embedding: np.ndarray
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self._ops = _ThumbnailOps(image_size_px)
        reference = encoder.get_reference_frame(task_digest)
        scene = encoder.register_scene(
            PerceptionInputs(task_digest, text_embedding, reference.reshape(1, len(reference), -1))
        )
        self._task_is_rigid = float(encoder.is_task_rigid(task_digest))
        self._reference = make_constant(reference).permute(0, 3, 1, 2)
        self._reference_shift = make_constant(scene.shift)
        self._constant_features = torch.cat(
            [
                make_constant(scene.object_position_features),
                encoder.scene_pca(scene.reference),
                encoder.text_pca(text_embedding),
            ]
        )

    def forward(self, state: Tensor, pose: Tensor, *inputs: Tensor) -> Tensor:
        """Return the observation [1, observation_dim].

        `inputs` are each camera's first image, each camera's present image, and then the features of those images.
        """
        encoder = self.encoder
        images = self._ops.make_thumbnails(torch.stack(inputs[: len(inputs) // 2]))
        features = torch.stack(inputs[len(inputs) // 2 :]).half().float()
        first_images, _ = images.chunk(2)
        first_pooled, pooled = torch.cat([features, self._ops.pool_thumbnails(images)], 1).chunk(2)
        difference = self._ops.pool_thumbnails(first_images - self._reference).flatten()
        shifts = [*map(self._ops.estimate_shift, self._reference, first_images, strict=True)]
        shift = self._reference_shift + self._task_is_rigid * torch.cat(shifts)
        pose_offset = torch.cat([shift, difference, torch.ones(1)]) @ encoder.pose_offset_matrix
        layout = torch.cat(
            [_apply_projection(one, difference) for one in (encoder.task_layout_pca, encoder.demo_layout_pca)]
        )
        parts = [
            encoder.encode_proprio(state[None], pose[None], pose_offset)[0],
            LAYOUT_SCALE * layout.clamp(-MAX_LAYOUT_COMPONENT, MAX_LAYOUT_COMPONENT),
            self._constant_features,
            _apply_projection(encoder.change_pca, pooled - first_pooled),
        ]
        return torch.cat(parts)[None]
