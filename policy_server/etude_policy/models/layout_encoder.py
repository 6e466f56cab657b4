"""The observation encoder of tasks with no demonstration, and of instructions with images.

It gives the arm's pose relative to the scene, by registering an episode's first frames against its task's reference.
The policy then meets the same problem in every layout, so that one success teaches it about all of them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude_core.nn.modules import PcaProjection
from etude_core.schema.robot_spec import RobotSpec
from etude_core.vision import thumbnails
from etude_core.vision.thumbnails import POOLED_THUMBNAIL_DIM, THUMBNAIL_SIZE_PX
from etude_policy.models.observation_encoder import ObservationEncoder, ObservationEncoderSpec, PerceptionInputs

LAYOUT_SCALE = 0.3  # small, so that the layout matters only once many episodes have shown that it does
MAX_LAYOUT_COMPONENT = 6.0
POSE_BIAS_STD = 0.7  # in maximum chunk displacements
ONLINE_POSE_NOISE_STD = 0.15  # the same
PRACTICED_TASK_INDEX = -1  # of the reference frames of a task that has no demonstration


@dataclass(frozen=True)
class SceneRegistration:
    """An episode's first frames, compared with its task's reference frames."""

    reference: np.ndarray  # pooled thumbnails of the demonstrated scene that is most similar
    difference: np.ndarray  # from the pooled thumbnails of the task's reference; with prompt images, their positions
    shift: np.ndarray  # [camera x 2]: right and down, in frame sides
    object_position_features: np.ndarray  # the positions of the prompt images, at a fixed length
    pooled_features: np.ndarray | None = None  # [camera, dim] of the first frames; it is not stored


class LayoutEncoder(ObservationEncoder[SceneRegistration]):
    """Its visual inputs are principal components of the change in frozen features since the first frames."""

    references: Tensor  # uint8 [task + 1, camera, size, size, 3]: thumbnails
    nearest_task_index: Tensor  # of the demonstrated task whose scene is most like the practiced task's
    task_is_rigid: Tensor  # bool [task]: whether its objects move together between layouts
    pose_offset_matrix: Tensor  # maps a scene's shift, its difference and 1 to a pose offset

    def __init__(self, robot: RobotSpec, spec: ObservationEncoderSpec, has_base: bool) -> None:
        camera_count = len(robot.cameras)
        super().__init__(
            robot,
            spec,
            has_base,
            task_layout=spec.layout_components,
            demo_layout=spec.layout_components,
            prompt_positions=2 * camera_count * spec.max_prompt_images,
            scene=spec.scene_components,
            visual=spec.change_components,
        )
        self._max_prompt_images = spec.max_prompt_images
        pooled_dim = camera_count * POOLED_THUMBNAIL_DIM
        self.change_pca = PcaProjection(camera_count * spec.image_features, spec.change_components)
        self.scene_pca = PcaProjection(pooled_dim, spec.scene_components)
        self.demo_layout_pca = PcaProjection(pooled_dim, spec.layout_components)
        self.task_layout_pca = PcaProjection(pooled_dim, spec.layout_components)
        shape = (len(spec.tasks) + 1, camera_count, THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3)
        self.register_buffer("references", torch.zeros(shape, dtype=torch.uint8))
        self.register_buffer("nearest_task_index", torch.tensor(0))
        self.register_buffer("task_is_rigid", torch.zeros(len(spec.tasks), dtype=torch.bool))
        self.register_buffer("pose_offset_matrix", torch.zeros(2 * camera_count + pooled_dim + 1, self._action_dim))
        # Without strong noise these inputs identify the episode, and the critics memorize each episode's outcome.
        self._set_noise_std(self.layout.task_layout, offline=0.1, online=0.35)
        self._set_noise_std(self.layout.demo_layout, offline=0.1, online=0.35)
        self._set_noise_std(self.layout.prompt_positions, offline=0.1, online=0.03)
        self._set_noise_std(self.layout.scene, offline=0.3, online=0.1)
        self._set_noise_std(self.layout.visual, offline=0.6, online=1.0)

    def _get_task_index(self, task_digest: str) -> int:
        return self._task_digests.index(task_digest) if task_digest in self._task_digests else PRACTICED_TASK_INDEX

    def has_reference_frame(self, task_digest: str) -> bool:
        return bool(self.references[self._get_task_index(task_digest)].any())

    def get_reference_frame(self, task_digest: str) -> np.ndarray:
        """Return the task's reference thumbnails [camera, size, size, 3], from 0 to 255."""
        return self.references[self._get_task_index(task_digest)].float().cpu().numpy()

    def set_reference_frame(self, task_digest: str, first_features: np.ndarray) -> None:
        """Make the frames whose features are `first_features` [camera, dim] the task's reference."""
        first_thumbnails = thumbnails.extract_thumbnails(first_features)
        self.references[self._get_task_index(task_digest)] = torch.tensor(first_thumbnails)
        if task_digest not in self._task_digests:
            self.nearest_task_index.fill_(self._find_nearest_task(first_thumbnails))

    def _find_nearest_task(self, first_thumbnails: np.ndarray) -> int:
        references = map(self.get_reference_frame, self._task_digests)
        return int(np.argmin([thumbnails.compute_registration_error(one, first_thumbnails) for one in references]))

    def is_task_rigid(self, task_digest: str) -> bool:
        """Return whether the shift of a scene of that task, which has a reference, applies to the pose."""
        task_index = self._get_task_index(task_digest)
        return bool(self.task_is_rigid[self.nearest_task_index if task_index == PRACTICED_TASK_INDEX else task_index])

    def register_scene(self, inputs: PerceptionInputs) -> SceneRegistration:
        """Register the first frames. A task with no demonstration goes by way of the most similar demonstrated scene.

        With prompt images, the position of the last one is the shift, and the rest of the scene is ignored.
        """
        first_features = inputs.visual[0]
        positions = inputs.object_positions
        position_features = thumbnails.encode_object_positions(positions, self._max_prompt_images, len(first_features))
        pooled_features = thumbnails.compute_pooled_features(first_features, positions)
        if positions is not None:
            zeros = np.zeros(len(first_features) * POOLED_THUMBNAIL_DIM, np.float32)
            difference = np.pad(positions.ravel(), (0, len(zeros) - positions.size))
            return SceneRegistration(zeros, difference, positions[-1].ravel(), position_features, pooled_features)
        first_thumbnails = thumbnails.extract_thumbnails(first_features)
        has_reference = self.has_reference_frame(inputs.task_digest)
        reference = self.get_reference_frame(inputs.task_digest) if has_reference else first_thumbnails
        shift = thumbnails.estimate_shift(reference, first_thumbnails)
        task_index = self._get_task_index(inputs.task_digest)
        demo_reference = reference
        if task_index == PRACTICED_TASK_INDEX:
            task_index = int(self.nearest_task_index) if has_reference else self._find_nearest_task(first_thumbnails)
            demo_reference = self.get_reference_frame(self._task_digests[task_index])
            shift += thumbnails.estimate_shift(demo_reference, reference)
        return SceneRegistration(
            reference=thumbnails.pool_thumbnails(demo_reference).ravel(),
            difference=thumbnails.pool_thumbnails(first_thumbnails - reference).ravel(),
            shift=shift * bool(self.task_is_rigid[task_index]),
            object_position_features=position_features,
            pooled_features=pooled_features,
        )

    def compute_pose_offset(self, scene: SceneRegistration) -> np.ndarray:
        """Return how far [action_dim], in state units, the task's path lies from that in the reference layout."""
        return np.concatenate([scene.shift, scene.difference, [1]]) @ self.pose_offset_matrix.cpu().numpy()

    def fit_proprio_normalization(self, states: np.ndarray, poses: np.ndarray) -> None:
        """Fit to `states` [sample, state_dim] and `poses` [sample, action_dim]."""
        proprio = np.hstack([poses, np.zeros_like(poses), states[:, self._action_dim :]])
        # The floor keeps an axis that no demonstration moved from dominating the others when it does move.
        scale = np.maximum(proprio.std(0), 0.1 * np.median(poses.std(0)) + 1e-3)
        displacement = self.max_chunk_displacement.cpu().numpy()
        scale[self.layout.tracking_error] = np.where(displacement > 0, displacement, 1)
        self.proprio_mean.copy_(torch.tensor(proprio.mean(0)))
        self.proprio_scale.copy_(torch.tensor(scale))

    def _encode_visual(self, scene: SceneRegistration, inputs: PerceptionInputs) -> Tensor:
        assert scene.pooled_features is not None
        changes = thumbnails.compute_pooled_features(inputs.visual, inputs.object_positions) - scene.pooled_features
        return self.change_pca(changes.reshape(len(changes), -1))

    def forward(
        self, scene: SceneRegistration | None, states: np.ndarray, poses: np.ndarray, static_features: Tensor
    ) -> Tensor:
        assert scene
        pose_offset = self._to_tensor(self.compute_pose_offset(scene))
        proprio = self.encode_proprio(self._to_tensor(states), self._to_tensor(poses), pose_offset)
        layout = torch.cat([self.task_layout_pca(scene.difference), self.demo_layout_pca(scene.difference)])
        scene_features = [
            LAYOUT_SCALE * layout.clamp(-MAX_LAYOUT_COMPONENT, MAX_LAYOUT_COMPONENT),
            self._to_tensor(scene.object_position_features),
            self.scene_pca(scene.reference),
        ]
        return torch.cat([proprio, torch.cat(scene_features).expand(len(proprio), -1), static_features], 1)

    def _replace_pose_std(self, std: Tensor, pose_std: float) -> Tensor:
        return torch.cat([pose_std * self._normalized_displacement, std[self.layout.pose.stop :]])

    def sample_online_noise(self, batch_size: int) -> Tensor:
        return self._sample_noise(self._replace_pose_std(self.online_noise_std, ONLINE_POSE_NOISE_STD), batch_size)

    def sample_observation_bias(self, seed: int) -> Tensor:
        """Sample an offset [observation_dim] for a whole episode's observations, which moves the policy's path."""
        std = self._replace_pose_std(self.offline_noise_std, POSE_BIAS_STD)
        return std * self._to_tensor(np.random.default_rng([seed, 1]).standard_normal(len(std)))

    def compute_kernel_features(self, observations: Tensor) -> Tensor:
        """Map `observations` to coordinates in which two states of one task are similar within a distance of 1."""
        pose_scale = self.proprio_scale[self.layout.pose]
        displacement = self.max_chunk_displacement
        bandwidth = torch.where(displacement > 0, displacement * (self._action_dim / 4) ** 0.5, 4 * pose_scale)
        parts = [
            observations[:, self.layout.pose] * pose_scale / bandwidth,
            0.35 * observations[:, self.layout.task_layout],
            0.125 * observations[:, self.layout.visual],
        ]
        return torch.cat(parts, 1)
