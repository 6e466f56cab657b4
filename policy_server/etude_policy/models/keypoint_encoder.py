"""The observation encoder of demonstrated tasks. Its visual inputs are object keypoints in the present frames."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude_core.schema.robot_spec import RobotSpec
from etude_policy.models.keypoint_detector import KeypointDetector
from etude_policy.models.observation_encoder import ObservationEncoder, ObservationEncoderSpec, PerceptionInputs

# Positions are in coordinates in which a frame spans [-1, 1].
MIN_POSITION_SCALE = 0.12
POSITION_NOISE_STD = 0.01
CAMERA_SHIFT_STD = 0.02  # moves all the keypoints of a camera together
VISIBILITY_NOISE_STD = 0.2
GRIPPER_NOISE_STD = 0.1  # of the normalized pose and tracking error of a gripper axis
MIN_POSE_SCALE = 0.5  # in maximum chunk displacements
MIN_TRACKING_ERROR_SCALE = 0.25  # the same
FROZEN_AXIS_SCALE = 1e9  # hides an axis that the policy does not control


class KeypointScene(NamedTuple):
    task_index: int
    first_keypoints: np.ndarray  # [camera, keypoint, 3]


class KeypointEncoder(ObservationEncoder[KeypointScene]):
    """Each keypoint gives three inputs: its x, its y and its visibility."""

    keypoint_mean: Tensor  # [task, camera, keypoint, 3]
    position_scale: Tensor  # [camera]
    task_text_features: Tensor  # [task, text_components]

    def __init__(self, robot: RobotSpec, spec: ObservationEncoderSpec, has_base: bool) -> None:
        assert spec.keypoint_detector
        shape = (len(spec.tasks), len(robot.cameras), spec.keypoint_detector.keypoints_per_camera, 3)
        super().__init__(robot, spec, has_base, visual=int(np.prod(shape[1:])))
        self.detector = KeypointDetector(spec.keypoint_detector, len(spec.tasks), len(robot.cameras))
        self.register_buffer("keypoint_mean", torch.zeros(shape))
        self.register_buffer("position_scale", torch.ones(len(robot.cameras)))
        self.register_buffer("task_text_features", torch.zeros(len(spec.tasks), spec.text_components))
        for axis in robot.gripper_axes:
            for part in (self.layout.pose, self.layout.tracking_error):
                self._set_noise_std(slice(part.start + axis, part.start + axis + 1), *2 * [GRIPPER_NOISE_STD])

    def get_task_index(self, task_digest: str, text_embedding: np.ndarray) -> int:
        """Return the index of that task, or else of the demonstrated task whose instruction is most similar."""
        if task_digest in self._task_digests:
            return self._task_digests.index(task_digest)
        return int((self.task_text_features - self.text_pca(text_embedding)).square().sum(1).argmin())

    def register_scene(self, inputs: PerceptionInputs) -> KeypointScene:
        task_index = self.get_task_index(inputs.task_digest, inputs.text_embedding)
        return KeypointScene(task_index, self.detector.detect_keypoints(inputs.visual[:1], task_index)[0])

    @staticmethod
    def _fill_occlusions(first_keypoints: Tensor, keypoints: Tensor) -> Tensor:
        """Place a hidden point where it was in the first frame, which is right for an object that was not moved."""
        visibility = keypoints[..., 2:]
        positions = visibility * keypoints[..., :2] + (1 - visibility) * first_keypoints[..., :2]
        return torch.cat([positions, visibility], -1)

    @property
    def _keypoint_scale(self) -> Tensor:
        """[camera, 1, 3]"""
        scale = self.position_scale
        return torch.stack([scale, scale, torch.ones_like(scale)], 1)[:, None]

    def encode_keypoints(self, task_index: int, first_keypoints: Tensor, keypoints: Tensor) -> Tensor:
        """Normalize `keypoints` [observation, camera, keypoint, 3] to the `visual` part [observation, size]."""
        centered = self._fill_occlusions(first_keypoints, keypoints) - self.keypoint_mean[task_index]
        return (centered / self._keypoint_scale).flatten(1)

    def _encode_visual(self, scene: KeypointScene, inputs: PerceptionInputs) -> Tensor:
        keypoints = self._to_tensor(self.detector.detect_keypoints(inputs.visual, scene.task_index))
        return self.encode_keypoints(scene.task_index, self._to_tensor(scene.first_keypoints), keypoints)

    def fit_keypoint_mean(self, task_index: int, episodes: list[np.ndarray]) -> Tensor:
        """Set the mean of the task's keypoints that have none, from `episodes` of [observation, camera, keypoint, 3].

        Return the variance [camera, keypoint] of each keypoint's position.
        """
        keypoints = torch.cat([self._fill_occlusions(one[0], one) for one in map(self._to_tensor, episodes)])
        mean = self.keypoint_mean[task_index]
        mean.copy_(torch.where(mean.any(-1, keepdim=True), mean, keypoints.mean(0)))
        return keypoints[..., :2].var(0).mean(-1)

    def fit_keypoint_normalization(self, episodes_by_task: list[list[np.ndarray]]) -> None:
        """Set the keypoints' means, and one scale for each camera, from the keypoints of each task's episodes."""
        variances = torch.stack([self.fit_keypoint_mean(*task) for task in enumerate(episodes_by_task)])
        mean_variances = variances.sum((0, 2)) / self.detector.is_active.sum((0, 2)).clamp(min=1)
        self.position_scale.copy_(mean_variances.sqrt().clamp(min=MIN_POSITION_SCALE))

    def fit_proprio_normalization(self, states: np.ndarray, poses: np.ndarray, frozen_axes: tuple[int, ...]) -> None:
        """Fit to `states` [sample, state_dim] and `poses` [sample, action_dim], and hide the `frozen_axes`."""
        proprio = self._concatenate_proprio(self._to_tensor(states), self._to_tensor(poses))
        scale = proprio.std(0, correction=0)
        scale = scale.clamp(min=0.05 * float(scale[self.layout.pose].mean()) + 1e-3)
        displacement = self.max_chunk_displacement
        pose_scale = scale[self.layout.pose]
        error_scale = scale[self.layout.tracking_error]
        pose_scale.clamp_(min=MIN_POSE_SCALE * displacement)
        error_scale.mul_(3).clamp_(min=MIN_TRACKING_ERROR_SCALE * displacement)
        for part_scale in (pose_scale, error_scale):
            part_scale[list(frozen_axes)] = FROZEN_AXIS_SCALE
        self.proprio_mean.copy_(proprio.mean(0))
        self.proprio_scale.copy_(scale)

    def _sample_noise(self, std: Tensor, batch_size: int) -> Tensor:
        noise = super()._sample_noise(std, batch_size)
        shape = (batch_size, *self.keypoint_mean.shape[1:])
        keypoint_noise = torch.randn(shape, device=std.device)
        keypoint_noise[..., :2] *= POSITION_NOISE_STD
        keypoint_noise[..., :2] += CAMERA_SHIFT_STD * torch.randn_like(keypoint_noise[:, :, :1, :2])
        keypoint_noise[..., 2] *= VISIBILITY_NOISE_STD
        is_active = self.detector.is_active.any(0)[..., None]
        noise[:, self.layout.visual] = (is_active * keypoint_noise / self._keypoint_scale).flatten(1)
        return noise
