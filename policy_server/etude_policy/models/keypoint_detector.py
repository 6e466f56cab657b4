"""A fully convolutional network that locates each task's object keypoints in each camera's frame."""

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from etude_core.config.training_config import CropBox

FRAME_BATCH_SIZE = 32
INITIAL_LOGIT = -6.0  # makes "not visible", whose logit is 0, about as likely as all the cells together


class KeypointDetectorSpec(Struct, frozen=True):
    """The detector's architecture, and the preprocessing of its frames."""

    image_size_px: int
    crops: dict[str, CropBox]
    keypoints_per_camera: int
    uses_resnet: bool


def _make_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    padding = dilation * ((kernel - 1) // 2)
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False), nn.BatchNorm2d(outputs)
    )


class SmallTrunk(nn.Module):
    """Four convolutions that are trained from scratch, with a receptive field of 34 px."""

    stride_px = 4
    channel_count = 24

    def __init__(self) -> None:
        super().__init__()
        width = self.channel_count
        self.stem = nn.Sequential(
            _make_convolution(3, 16, 4, 2), nn.ReLU(True), _make_convolution(16, width, 4, 2), nn.ReLU(True)
        )
        self.context = nn.Sequential(
            _make_convolution(width, width, 3), nn.ReLU(True), _make_convolution(width, width, 3, dilation=2)
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return (features + self.context(features)).relu()


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _make_convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return (self.downsample(features) + self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))).relu()


class ResNetTrunk(nn.Module):
    """The first two stages of ResNet-18 (arXiv 1512.03385), with the tensor names of timm's checkpoints."""

    stride_px = 8
    channel_count = 128

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_ResidualBlock(64, 64, 1), _ResidualBlock(64, 64, 1))
        self.layer2 = nn.Sequential(_ResidualBlock(64, 128, 2), _ResidualBlock(128, 128, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.layer2(self.layer1(features))


class HeatmapNetwork(nn.Module):
    """Maps one camera's frames to a heatmap of logits for each keypoint of each task."""

    def __init__(self, spec: KeypointDetectorSpec, task_count: int) -> None:
        super().__init__()
        self.trunk = ResNetTrunk() if spec.uses_resnet else SmallTrunk()
        self.head = nn.Conv2d(self.trunk.channel_count, task_count * spec.keypoints_per_camera, 1)
        self._task_count = task_count
        nn.init.constant_(self.get_parameter("head.bias"), INITIAL_LOGIT / 2)

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB `images` [batch, 3, size, size] in [0, 1] to logits [batch, task, keypoint, cells, cells]."""
        # The gains let the logits reach their range in a few hundred updates, and match ImageNet's statistics.
        features = self.trunk(((images - 0.45) / 0.225).contiguous(memory_format=torch.channels_last))
        return (2 * self.head(features)).unflatten(1, (self._task_count, -1))


def convert_frames(frames: Tensor) -> Tensor:
    """Convert uint8 `frames` [batch, size, size, 3] to float images [batch, 3, size, size] in [0, 1]."""
    return frames.permute(0, 3, 1, 2).float() / 255


def get_cell_centers(cell_count: int, device: torch.device) -> Tensor:
    """Return the centers [cell_count², 2] of a square heatmap's cells in row-major order, as x and y in [-1, 1]."""
    centers = (2 * torch.arange(cell_count, device=device) + 1) / cell_count - 1
    return torch.stack([centers.repeat(cell_count), centers[:, None].expand(-1, cell_count).flatten()], 1)


def locate_peaks(heatmaps: Tensor, search_mask: Tensor | None = None) -> Tensor:
    """Return [..., 3]: the x and y in [-1, 1] of each heatmap's peak, and the probability that its point is visible.

    `heatmaps` [..., cells, cells] are logits. The position is a soft-argmax over the 3x3 cells around the maximum, so
    that two modes are never averaged. `search_mask` [..., cells²] limits where that maximum may be.
    """
    cell_count = heatmaps.shape[-1]
    logits = heatmaps.flatten(-2)
    centers = get_cell_centers(cell_count, heatmaps.device)
    peaks = centers[(logits if search_mask is None else logits - 1e3 * ~search_mask).argmax(-1)]
    is_outside_window = (centers - peaks[..., None, :]).abs().amax(-1) > 3 / cell_count
    logits = logits - 1e3 * is_outside_window
    return torch.cat([logits.softmax(-1) @ centers, logits.logsumexp(-1, keepdim=True).sigmoid()], -1)


class KeypointDetector(nn.Module):
    """One heatmap network for each camera."""

    is_active: Tensor  # bool [task, camera, keypoint]: whether an object is assigned to that keypoint

    def __init__(self, spec: KeypointDetectorSpec, task_count: int, camera_count: int) -> None:
        super().__init__()
        self.spec = spec
        self.networks = nn.ModuleList(HeatmapNetwork(spec, task_count) for _ in range(camera_count))
        shape = (task_count, camera_count, spec.keypoints_per_camera)
        self.register_buffer("is_active", torch.zeros(shape, dtype=torch.bool))
        self.eval()

    def forward(self, frames: Tensor, task_index: int) -> Tensor:
        """Map uint8 `frames` [batch, camera, size, size, 3] to keypoints [batch, camera, keypoint, 3].

        A keypoint is as `locate_peaks` returns it, or zero if it is not active.
        """
        heatmaps = [
            network(convert_frames(frames[:, camera_index]))[:, task_index]
            for camera_index, network in enumerate(self.networks)
        ]
        return locate_peaks(torch.stack(heatmaps, 1)) * self.is_active[task_index, ..., None]

    @torch.no_grad()
    def detect_keypoints(self, frames: np.ndarray, task_index: int) -> np.ndarray:
        """Apply `forward` to any number of `frames`, in batches."""
        batches = torch.tensor(frames).split(FRAME_BATCH_SIZE)
        return torch.cat([self(batch.to(self.is_active.device), task_index) for batch in batches]).cpu().numpy()
