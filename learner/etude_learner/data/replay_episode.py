"""An encoded episode, as replay keeps it and as a run stores it in `memories/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from etude_core.config.training_config import TrainingConfig
from etude_core.storage.safetensors_io import load_tensors, save_tensors
from etude_learner.data.trajectory import Trajectory
from etude_learner.data.transitions import TransitionBatch, compute_rewards, make_transitions, relabel_interventions
from etude_policy.models.layout_encoder import SceneRegistration
from etude_policy.models.observation_encoder import ObservationEncoder


class _Metadata(Struct):
    observations: list[int]


@dataclass(frozen=True)
class ReplayEpisode:
    """It holds no frames or raw features. Its transitions are made again when the encoder or the reward is refitted."""

    name: str
    trajectory: Trajectory
    static_features: Tensor  # [observation, size]
    progress: np.ndarray | None  # [observation]
    scene: SceneRegistration | None = None  # with the layout encoder only, as is the next
    scene_changes: np.ndarray | None = None  # from `align_scene_changes`

    def save(self, directory: Path) -> None:
        """Write `directory/NAME.safetensors`."""
        arrays = {
            "states": self.trajectory.states,
            "poses": self.trajectory.poses,
            "velocities": self.trajectory.velocities,
            "chunks": self.trajectory.durations,
            "corrected": self.trajectory.is_intervention,
            "seen": self.static_features.cpu().numpy(),
            "progress": self.progress,
            "effects": self.scene_changes,
        }
        if scene := self.scene:
            arrays["reference"] = scene.reference
            arrays["difference"] = scene.difference
            arrays["shift"] = scene.shift
            arrays["slots"] = scene.object_position_features
        present_arrays = {key: array for key, array in arrays.items() if array is not None}
        save_tensors(
            directory / f"{self.name}.safetensors", present_arrays, _Metadata(self.trajectory.observation_indices)
        )

    @classmethod
    def load(cls, directory: Path, name: str, success: bool, device: str) -> Self:
        """Read `directory/name.safetensors`. `success` is not stored, since the label can change."""
        arrays, metadata = load_tensors(directory / f"{name}.safetensors", _Metadata)
        trajectory = Trajectory(
            observation_indices=metadata.observations,
            states=arrays["states"],
            poses=arrays["poses"],
            velocities=arrays["velocities"],
            durations=arrays["chunks"],
            is_intervention=arrays["corrected"],
            success=success,
        )
        scene = None
        if "reference" in arrays:
            scene = SceneRegistration(arrays["reference"], arrays["difference"], arrays["shift"], arrays["slots"])
        static_features = torch.from_numpy(arrays["seen"]).to(device)
        return cls(name, trajectory, static_features, arrays.get("progress"), scene, arrays.get("effects"))

    def encode_observations(self, encoder: ObservationEncoder[Any]) -> Tensor:
        """Return the networks' inputs [observation, observation_dim]."""
        return encoder(self.scene, self.trajectory.states, self.trajectory.poses, self.static_features)

    def make_batch(
        self,
        observations: Tensor,
        progress: np.ndarray | None,
        config: TrainingConfig,
        scene_progress: np.ndarray | None = None,
    ) -> TransitionBatch:
        """Return the episode's transitions, with rewards from `progress` [observation]."""
        trajectory = self.trajectory
        batch = make_transitions(
            observations=observations,
            actions=trajectory.velocities,
            rewards=compute_rewards(progress, len(trajectory.durations), trajectory.success, config.reward),
            durations=trajectory.durations,
            success=trajectory.success,
            config=config.sac,
            scene_progress=scene_progress,
        )
        return relabel_interventions(batch, trajectory.is_intervention, config)
