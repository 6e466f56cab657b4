"""The language-conditioned policy, stored in one file with its spec."""

from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from etude_core.nn.modules import CheckpointedModule, ModuleSpec
from etude_core.schema.base_policy_spec import BasePolicySpec, PolicyHead
from etude_core.schema.robot_spec import RobotSpec
from etude_policy.base_policies.chunk_broker import BaseActionWindow
from etude_policy.inference.trajectory_replay import ReferenceTrajectory
from etude_policy.models.actors import MAX_STEERING_STD, Actor, NoiseSteeringActor, ResidualActor
from etude_policy.models.flow_head import FlowHead
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.observation_encoder import ObservationEncoder, ObservationEncoderSpec


class PolicySpec(ModuleSpec, frozen=True):
    """The policy's architecture, and how it explores during practice."""

    robot: RobotSpec  # its action space holds the policy's own position and speed limits
    observation_encoder: ObservationEncoderSpec = msgspec.field(name="senses")
    hidden_dim: int = msgspec.field(default=128, name="width")
    noise_scale: float = msgspec.field(default=1.0, name="noise")  # of the actor's standard deviation
    exploration_scale: float = msgspec.field(default=1.0, name="boldness")  # multiplies it, on the robot only
    observation_bias_scale: float = msgspec.field(default=0.0, name="roaming")  # see `sample_observation_bias`
    reference_trajectories: tuple[ReferenceTrajectory, ...] = msgspec.field(default=(), name="trails")
    trajectory_replay_probability: float = msgspec.field(default=0.0, name="rehearsing")  # for each episode
    version: int = 0  # 0 is the pretrained policy
    base: BasePolicySpec | None = None
    head: PolicyHead = "direct"
    frozen_axes: tuple[int, ...] = ()  # these stay still, or with a base are not corrected
    gripper_noise_scale: float = 1.0


class Policy(CheckpointedModule[PolicySpec]):
    """The observation encoder, the actor and an optional flow head."""

    spec_type = PolicySpec

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        encoder_type = KeypointEncoder if spec.observation_encoder.keypoint_detector else LayoutEncoder
        encoder: ObservationEncoder[Any] = encoder_type(spec.robot, spec.observation_encoder, bool(spec.base))
        self.observation_encoder = encoder
        action_dim = len(spec.robot.action_space.names)
        actor_arguments = (encoder.layout.size, action_dim, spec.hidden_dim, spec.noise_scale)
        self.flow: FlowHead | None = None
        self.actor: Actor
        if spec.base:
            self.actor = ResidualActor(*actor_arguments, encoder.get_base_action)
        elif spec.head == "direct":
            self.actor = Actor(*actor_arguments)
        else:
            self.flow = FlowHead(encoder.layout.size, action_dim, spec.robot.chunk_ticks, spec.hidden_dim)
            actor_type = NoiseSteeringActor if spec.head == "dsrl" else ResidualActor
            self.actor = actor_type(*actor_arguments, self.flow.compute_velocity)
        if isinstance(encoder, KeypointEncoder):
            # A keypoint that is discovered during practice must not change the actions when its input appears.
            for first_layer in (self.actor.net[0], *(self.flow.context[:1] if self.flow else ())):
                first_layer.get_parameter("weight").data[:, encoder.layout.visual] = 0
        self.update_spec()

    def update_spec(self, **changes: Any) -> None:
        """Replace fields of the spec that do not affect the architecture, and update the actor's masks."""
        self.spec = msgspec.structs.replace(self.spec, **changes)
        action_mask = torch.ones(self.actor.action_dim)
        action_mask[list(self.spec.frozen_axes)] = 0
        self.actor.action_mask.copy_(action_mask)
        action_mask[list(self.spec.robot.gripper_axes)] *= self.spec.gripper_noise_scale
        self.actor.noise_mask.copy_(action_mask)

    def compute_velocities(self, observations: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """Return the velocity of each tick, [batch, chunk_ticks, action_dim]. Only a flow head's varies in a chunk."""
        pre_tanh = self.actor.sample_pre_tanh(observations, noise)
        velocity = self.actor.compute_velocity(observations, pre_tanh)
        velocities = velocity[:, None].expand(-1, self.spec.robot.chunk_ticks, -1)
        if self.flow is None:
            return velocities
        flow_noise = MAX_STEERING_STD * pre_tanh.tanh() if self.spec.head == "dsrl" else None
        residuals = self.flow(observations, flow_noise)[:, 1:]
        return self.actor.action_mask * (velocities + residuals - residuals.mean(1, keepdim=True)).clamp(-1, 1)

    @torch.no_grad()
    def compute_action_chunk(
        self, observation: Tensor, noise: Tensor, pose: np.ndarray, base_window: BaseActionWindow | None = None
    ) -> np.ndarray:
        """Return the actions [chunk_ticks, action_dim] that leave `pose`, for `observation` [1, observation_dim].

        A policy with a base needs the base's actions for the same ticks, `base_window`.
        """
        action_space = self.spec.robot.action_space
        velocities = self.compute_velocities(observation, noise)[0].cpu().numpy()
        if base_window:
            base_action = self.observation_encoder.get_base_action(observation)[0].cpu().numpy()
            return base_window.apply_residual(velocities[0] - base_action, action_space)
        return action_space.velocities_to_actions(velocities.astype(float), pose)
