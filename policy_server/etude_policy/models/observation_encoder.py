"""Builds the networks' input vector from the robot's state, the instruction and the frames.

The policy server and the learner both use this code. A subclass supplies the visual inputs.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from etude_core.nn.modules import PcaProjection
from etude_core.schema.robot_spec import RobotSpec
from etude_policy.models.keypoint_detector import KeypointDetectorSpec
from etude_policy.models.observation_layout import ObservationLayout

RECOVERY_GAIN = 0.5  # the fraction of a pose error that one chunk corrects


class ObservationEncoderSpec(Struct, frozen=True):
    """The sizes of an observation encoder. With `keypoint_detector`, the fields of the layout encoder are unused."""

    image_features: int  # the size of one camera's pooled features
    text_features: int
    tasks: tuple[str, ...]  # digests of the demonstrated instructions
    change_components: int = 16
    text_components: int = 12
    scene_components: int = 8
    layout_components: int = 8
    max_prompt_images: int = msgspec.field(default=0, name="pictures")  # in a demonstrated instruction
    keypoint_detector: KeypointDetectorSpec | None = None


class PerceptionInputs(NamedTuple):
    """All that an encoder reads of some observations of one episode, except the robot's state."""

    task_digest: str
    text_embedding: np.ndarray  # [text_dim]
    visual: np.ndarray  # frozen features [observation, camera, dim], or frames [observation, camera, size, size, 3]
    object_positions: np.ndarray | None = None  # [prompt image, camera, 2], in the episode's first frames
    base_actions: np.ndarray | None = None  # [observation, action_dim]


class ObservationEncoder[Scene](nn.Module, ABC):
    """`Scene` is what the subclass extracts once from an episode's first frames."""

    proprio_mean: Tensor
    proprio_scale: Tensor
    max_chunk_displacement: Tensor  # [action_dim], in state units; 0 for an axis that is not a position
    offline_noise_std: Tensor  # [observation_dim]: the input noise of pretraining
    online_noise_std: Tensor  # and that of practice

    def __init__(self, robot: RobotSpec, spec: ObservationEncoderSpec, has_base: bool, **visual_sizes: int) -> None:
        super().__init__()
        self._action_dim = len(robot.action_space.names)
        self._task_digests = spec.tasks
        self.layout = ObservationLayout.from_sizes(
            pose=self._action_dim,
            tracking_error=self._action_dim,
            other_state=len(robot.state_names) - self._action_dim,
            base_action=self._action_dim * has_base,
            text=spec.text_components,
            **visual_sizes,
        )
        self.text_pca = PcaProjection(spec.text_features, spec.text_components)
        self.register_buffer("proprio_mean", torch.zeros(self.layout.other_state.stop))
        self.register_buffer("proprio_scale", torch.ones(self.layout.other_state.stop))
        displacement = torch.tensor(robot.max_chunk_displacement).float()
        self.register_buffer("max_chunk_displacement", displacement, persistent=False)
        self.register_buffer("offline_noise_std", torch.zeros(self.layout.size), persistent=False)
        self.register_buffer("online_noise_std", torch.zeros(self.layout.size), persistent=False)
        # A policy that saw the tracking error clearly would learn only to keep its speed.
        self._set_noise_std(self.layout.tracking_error, offline=0.5, online=0.5)
        self._set_noise_std(self.layout.other_state, offline=0.1, online=0.03)
        self._set_noise_std(self.layout.text, offline=0.7, online=0.2)

    def _set_noise_std(self, part: slice, offline: Tensor | float, online: Tensor | float) -> None:
        self.offline_noise_std[part] = offline
        self.online_noise_std[part] = online

    @abstractmethod
    def register_scene(self, inputs: PerceptionInputs) -> Scene:
        """Analyze the first observation of `inputs`, which must be the episode's first."""

    @abstractmethod
    def _encode_visual(self, scene: Scene, inputs: PerceptionInputs) -> Tensor:
        """Return the `visual` part [observation, size] for `inputs`."""

    def encode_static_features(self, scene: Scene, inputs: PerceptionInputs) -> Tensor:
        """Return the parts from `base_action` on, [observation, size]."""
        visual = self._encode_visual(scene, inputs)
        base_actions = visual[:, :0] if inputs.base_actions is None else torch.tensor(inputs.base_actions).to(visual)
        return torch.cat([base_actions, self.text_pca(inputs.text_embedding).expand(len(visual), -1), visual], 1)

    def _concatenate_proprio(self, states: Tensor, poses: Tensor, pose_offset: Tensor | float = 0.0) -> Tensor:
        return torch.cat([poses - pose_offset, states[:, : self._action_dim] - poses, states[:, self._action_dim :]], 1)

    def encode_proprio(self, states: Tensor, poses: Tensor, pose_offset: Tensor | float = 0.0) -> Tensor:
        """Normalize `states` [observation, state_dim] and `poses` [observation, action_dim] to the leading parts."""
        return (self._concatenate_proprio(states, poses, pose_offset) - self.proprio_mean) / self.proprio_scale

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values).to(self.proprio_mean)

    def forward(self, scene: Scene | None, states: np.ndarray, poses: np.ndarray, static_features: Tensor) -> Tensor:
        """Return observations [observation, observation_dim]. `static_features` are from `encode_static_features`."""
        return torch.cat([self.encode_proprio(self._to_tensor(states), self._to_tensor(poses)), static_features], 1)

    def get_base_action(self, observations: Tensor) -> Tensor:
        """Return the base policy's velocity [batch, action_dim] in `observations` [batch, observation_dim]."""
        return observations[:, self.layout.base_action]

    def replace_instruction(self, observations: Tensor, text_embedding: np.ndarray) -> Tensor:
        """Return a copy of `observations` [batch, observation_dim] whose text part encodes `text_embedding`."""
        observations = observations.clone()
        observations[:, self.layout.text] = self.text_pca(text_embedding)
        return observations

    def sample_offline_noise(self, batch_size: int) -> Tensor:
        """Sample the input noise [batch_size, observation_dim] of pretraining."""
        return self._sample_noise(self.offline_noise_std, batch_size)

    def sample_online_noise(self, batch_size: int) -> Tensor:
        """Sample the input noise [batch_size, observation_dim] of practice."""
        return self._sample_noise(self.online_noise_std, batch_size)

    def _sample_noise(self, std: Tensor, batch_size: int) -> Tensor:
        return std * torch.randn(batch_size, len(std), device=std.device)

    @property
    def _normalized_displacement(self) -> Tensor:
        return self.max_chunk_displacement / self.proprio_scale[self.layout.pose]

    def perturb_pose(self, observations: Tensor, actions: Tensor, std: Tensor | float) -> tuple[Tensor, Tensor]:
        """Displace the pose in `observations`, and correct `actions` to return, so that cloning learns to recover.

        `std` is in maximum chunk displacements, as a number or for each row as [batch, 1].
        """
        errors = std * torch.randn_like(actions) * (self.max_chunk_displacement > 0)
        observations = observations.clone()
        observations[:, self.layout.pose] += errors * self._normalized_displacement
        return observations, (actions - RECOVERY_GAIN * errors).clamp(-1, 1)
