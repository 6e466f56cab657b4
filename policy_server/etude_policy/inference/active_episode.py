"""What the policy runner keeps of an episode that is in progress."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from etude_core.noise import CorrelatedNoise
from etude_core.transport.messages import Observation
from etude_policy.base_policies.action_cache import BaseActionCache
from etude_policy.base_policies.chunk_broker import ChunkBroker
from etude_policy.inference.trajectory_replay import ReferenceTrajectory
from etude_policy.models.observation_encoder import PerceptionInputs
from etude_policy.models.policy import Policy


@dataclass(frozen=True)
class BasePolicyRuntime:
    """A loaded base policy."""

    action_cache: BaseActionCache
    chunk_broker: ChunkBroker


@dataclass
class EpisodeRecording:
    """One entry for each observation, to be cached for the learner. A list that has fewer is not cached."""

    steps: list[int] = field(default_factory=list)
    features: list[np.ndarray] = field(default_factory=list)
    frames: list[np.ndarray] = field(default_factory=list)
    base_actions: list[np.ndarray] = field(default_factory=list)


@dataclass
class ActiveEpisode:
    """The state of one robot's episode."""

    first_observation: Observation
    first_features: np.ndarray  # [camera, dim]
    object_positions: np.ndarray | None  # [prompt image, camera, 2]
    noise_process: CorrelatedNoise
    recording: EpisodeRecording = field(default_factory=EpisodeRecording)
    observation_count: int = 0
    base_runtime: BasePolicyRuntime | None = None
    policy: Policy | None = None  # that `scene` was registered by
    scene: Any = None
    reference_trajectory: ReferenceTrajectory | None = None  # that this episode replays
    replay_generation: int | None = None  # in which that was decided; a hold or a takeover ends the replay

    def register_scene(self, policy: Policy, first_inputs: PerceptionInputs) -> None:
        """Analyze the first frames with the encoder of `policy`."""
        self.policy = policy
        self.scene = policy.observation_encoder.register_scene(first_inputs)
