"""Photometric and spatial augmentation of frames, with the same transform applied to their keypoint labels."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from etude_core.config.training_config import PerceptionConfig
from etude_policy.models.keypoint_detector import get_cell_centers

CROP_CELLS = 10  # of the heatmap; a convolutional network learns as much from a crop, at a fraction of the cost
RANDOM_CROP_PROBABILITY = 0.3  # the other crops contain a keypoint
MAX_ZOOM_OUT = 0.2  # the logarithm of the factor
OCCLUSION_PROBABILITY = 0.6
OCCLUDER_RADIUS_RANGE = (0.15, 0.75)  # in coordinates in which the crop spans [-1, 1]
SATURATION_JITTER = 0.2
OFFSET_JITTER = 0.04
MAX_NOISE_STD = 0.04


def _sample_symmetric(like: Tensor, *shape: int) -> Tensor:
    """Sample [len(like), *shape] uniformly from [-1, 1], on the device of `like`."""
    return 2 * torch.rand(len(like), *shape, device=like.device) - 1


def jitter_colors(images: Tensor, config: PerceptionConfig) -> Tensor:
    """Change the gain, tint, saturation, offset and noise of each of `images` [batch, 3, size, size] in [0, 1]."""
    gain, saturation, offset, noise = _sample_symmetric(images, 4, 1, 1, 1).unbind(1)
    images = images * (config.brightness_jitter * gain + config.tint_jitter * _sample_symmetric(images, 3, 1, 1)).exp()
    images = images + SATURATION_JITTER * saturation * (images - images.mean(1, keepdim=True))
    return (images + OFFSET_JITTER * offset + MAX_NOISE_STD * noise * torch.randn_like(images[:1])).clamp(0, 1)


def sample_crops(images: Tensor, labels: Tensor, size_px: int, config: PerceptionConfig) -> tuple[Tensor, Tensor]:
    """Take a shifted, scaled and rotated crop of `size_px` from each of `images` [batch, 3, size, size].

    `labels` [batch, point, 2] are in [-1, 1], and at least one for each image is not NaN. Return the crops, and the
    labels in the coordinates of the crops.
    """
    zoom = torch.rand_like(labels[:, 0, 0]) * (config.zoom_jitter + MAX_ZOOM_OUT) - MAX_ZOOM_OUT
    scales = size_px / images.shape[-1] / zoom.exp()
    point_indices = ((1 + torch.rand_like(labels[..., 0])) * labels[..., 0].isfinite()).argmax(1)
    centers = labels[torch.arange(len(labels)), point_indices] + 0.9 * scales[:, None] * _sample_symmetric(labels, 2)
    is_random = torch.rand_like(scales)[:, None] < RANDOM_CROP_PROBABILITY
    centers = torch.where(is_random, 0.8 * _sample_symmetric(labels, 2), centers)
    angles = config.rotation_jitter_rad * _sample_symmetric(labels)
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    transforms = torch.cat([scales[:, None, None] * rotations, centers[..., None]], 2)
    grid = affine_grid(transforms, [len(images), 3, size_px, size_px], align_corners=False)
    crops = grid_sample(images, grid, align_corners=False)
    return crops, (labels - centers[:, None]) @ rotations / scales[:, None, None]


def add_occluders(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Cover a disk of some `images` with a flat color or a recolored other image. Hidden `labels` leave the image."""
    centers = _sample_symmetric(images, 1, 2)
    min_radius, max_radius = OCCLUDER_RADIUS_RANGE
    radii = min_radius + (max_radius - min_radius) * torch.rand_like(centers[..., 0])
    radii *= torch.rand_like(radii) < OCCLUSION_PROBABILITY
    is_covered = (get_cell_centers(images.shape[-1], images.device) - centers).norm(dim=-1) < radii
    is_flat = _sample_symmetric(images, 1, 1, 1) > 0
    occluders = torch.where(is_flat, torch.rand_like(images[..., :1, :1]), images.roll(1, 0).flip(1))
    is_hidden = (labels - centers).norm(dim=-1) < radii - min_radius
    return torch.where(is_covered.view_as(images[:, :1]), occluders, images), labels.masked_fill(
        is_hidden[..., None], 9
    )
