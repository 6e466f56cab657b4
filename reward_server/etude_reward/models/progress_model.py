"""ReWiND's progress model: a causal transformer over an instruction and the frames so far."""

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from etude_core.nn.modules import CheckpointedModule, ModuleSpec, PcaProjection
from etude_core.transport.messages import RewardSource
from etude_reward.training.clip_sampling import CLIP_FRAMES, subsample_frame_indices

TASK_NOISE_FACTOR = 0.6  # the task input's training noise, as a multiple of the frames'
PATH_LENGTH_SCALE = 4.0


class RewardSpec(ModuleSpec, frozen=True):
    """The sizes of a `ProgressModel`, and which model the reward uses."""

    image_features: int
    text_features: int
    image_components: int = 48
    text_components: int = 32
    scene_components: int = 16
    width: int = 64
    layers: int = 1
    reward_source: RewardSource = msgspec.field(default="rewind", name="pays")


def compute_path_length(frames: Tensor) -> Tensor:
    """Return each frame's geodesic distance [clips, slots] from the first of `frames` [clips, slots, components].

    A frame is reached from its nearest earlier frame, so a stall adds nothing and a reversal reduces the distance.
    """
    distances = torch.cdist(frames, frames) / frames.shape[2] ** 0.5
    path_lengths = torch.zeros_like(distances[:, 0])
    for slot in range(1, frames.shape[1]):
        step, nearest = distances[:, slot, :slot].min(1, keepdim=True)
        path_lengths[:, slot, None] = path_lengths.gather(1, nearest) + step
    return path_lengths


class ProgressModel(CheckpointedModule[RewardSpec]):
    """Predicts task progress in [0, 1] from an instruction and a clip of `CLIP_FRAMES` frames (slots)."""

    causal_mask: Tensor

    spec_type = RewardSpec

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__(spec)
        self.images = PcaProjection(spec.image_features, spec.image_components)
        self.text = PcaProjection(spec.text_features, spec.text_components)
        self.scenes = PcaProjection(spec.image_features, spec.scene_components)
        # There is no positional encoding: with one, the model would learn to predict elapsed time.
        self.embed_change = nn.Linear(spec.image_components + 2, spec.width)
        self.embed_task = nn.Linear(spec.text_components + spec.scene_components, spec.width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(spec.width, 4, 2 * spec.width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(spec.layers)
        )
        hidden = nn.LayerNorm(spec.width), nn.Linear(spec.width, spec.width), nn.GELU()
        self.head = nn.Sequential(*hidden, nn.Linear(spec.width, 1), nn.Sigmoid())
        self.register_buffer("causal_mask", nn.Transformer.generate_square_subsequent_mask(CLIP_FRAMES), False)

    def forward(self, text: Tensor, scene: Tensor, frames: Tensor, noise_std: float = 0.0) -> Tensor:
        """Predict progress [clips, slots] from PCA-projected inputs.

        `text` is [clips, text_components], `scene` (the first frame) [clips, scene_components] and `frames` [clips,
        slots, image_components]. The transformer sees each frame's difference from the first, which generalizes to new
        scenes far better than the frame itself. `noise_std` adds Gaussian input noise for training.
        """
        change = frames - frames[:, :1]
        task = torch.cat([text, scene], 1)
        magnitudes = torch.stack([change.square().mean(2).sqrt(), PATH_LENGTH_SCALE * compute_path_length(frames)], 2)
        if noise_std:
            change = change + noise_std * torch.randn_like(change)
            task = task + TASK_NOISE_FACTOR * noise_std * torch.randn_like(task)
        x = self.embed_change(torch.cat([change, magnitudes], 2)) + self.embed_task(task)[:, None]
        for layer in self.layers:
            x = layer(x, self.causal_mask, is_causal=True)
        progress: Tensor = self.head(x)
        return progress[..., 0]

    @torch.no_grad()
    def predict_progress(self, text_embedding: np.ndarray, features: np.ndarray, start_index: int = 0) -> np.ndarray:
        """Return progress [frames - start_index] in [0, 1] for pooled `features` [frames, cameras, pooled_dim].

        Each frame is scored only from the frames up to it, separately for each camera; the cameras are then averaged.
        """
        end_indices = np.arange(start_index, len(features))
        frame_indices, slots = np.unique(
            np.stack([subsample_frame_indices(end + 1) for end in end_indices.tolist()]), return_inverse=True
        )
        clips = self.images(features[frame_indices]).transpose(0, 1)[:, slots].flatten(0, 1)
        scenes = self.scenes(features[0]).repeat_interleave(len(end_indices), 0)
        progress = (
            self(self.text(text_embedding).expand(len(clips), -1), scenes, clips)
            .unflatten(0, (-1, len(end_indices)))
            .mean(0)
        )
        scores = progress.cpu().numpy()[np.arange(len(end_indices)), np.minimum(end_indices, CLIP_FRAMES - 1)]
        return np.where(end_indices == 0, np.float32(0), scores)
