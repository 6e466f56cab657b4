"""A goal-conditioned reachability value, trained contrastively as in PRTS (arXiv 2604.27472).

The reward server trains it and scores episodes with it, and the policy server ranks chunks with it.
"""

import math
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from etude_core.nn.modules import CheckpointedModule, ModuleSpec, PcaProjection
from etude_core.vision.thumbnails import encode_object_positions


class ReachabilitySpec(ModuleSpec, frozen=True):
    """The sizes of a `ReachabilityValue`."""

    image_features: int  # pooled features, summed over the cameras
    text_features: int
    state_dim: int = msgspec.field(name="state")
    action_dim: int = msgspec.field(name="axes")
    camera_count: int = msgspec.field(name="cameras")
    prompt_image_count: int = msgspec.field(name="pictures")
    typical_decision_count: float = msgspec.field(name="decisions")  # the mean length of a successful episode
    width: int = 128


@dataclass(frozen=True)
class ValueInputs:
    """An episode up to the current frame, and its instruction."""

    pooled_features: np.ndarray  # [frames, cameras, pooled_dim], starting at the episode's first frame
    states: np.ndarray  # [frames, state_dim]
    text_embedding: np.ndarray  # [text_features]
    object_positions: np.ndarray | None  # [objects, cameras, 2]; None for a text-only instruction


TYPICAL_VALUE_GAIN_NATS = 2.5  # the increase in value over a typical successful episode
CHANGE_PCA_DIM = 16
SCENE_PCA_DIM = 8
TEXT_PCA_DIM = 16
EMBEDDING_DIM = 32


def _make_encoder_mlp(input_dim: int, width: int) -> nn.Sequential:
    hidden = [nn.Linear(input_dim, width), nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width)]
    return nn.Sequential(*hidden, nn.SiLU(), nn.Linear(width, EMBEDDING_DIM))


class ReachabilityValue(CheckpointedModule[ReachabilitySpec]):
    """Two encoders: one of the state and action, and one of the instruction. Neither sees the other's input.

    Their inner product is the log of the discounted probability of reaching the goal, plus a constant per instruction.
    """

    proprio_statistics: Tensor  # [2, state_dim + action_dim]: the mean and the scale of the state and the displacement
    value_range: Tensor  # the median increase in value over a successful episode
    value_threshold: Tensor  # an initial value below this marks the goal as unreachable

    spec_type = ReachabilitySpec

    def __init__(self, spec: ReachabilitySpec) -> None:
        super().__init__(spec)
        self.change_pca = PcaProjection(spec.image_features, CHANGE_PCA_DIM)
        self.scene_pca = PcaProjection(spec.image_features, SCENE_PCA_DIM)
        self.text_pca = PcaProjection(spec.text_features, TEXT_PCA_DIM)
        self.state_action_encoder = _make_encoder_mlp(
            CHANGE_PCA_DIM + SCENE_PCA_DIM + spec.state_dim + spec.action_dim + 1, spec.width
        )
        self.goal_encoder = _make_encoder_mlp(
            TEXT_PCA_DIM + 2 * spec.camera_count * spec.prompt_image_count, spec.width
        )
        self.log_scale = nn.Parameter(torch.tensor(math.log(5.0)))
        self.register_buffer("proprio_statistics", torch.ones(2, spec.state_dim + spec.action_dim))
        self.register_buffer("value_range", torch.tensor(TYPICAL_VALUE_GAIN_NATS))
        self.register_buffer("value_threshold", torch.tensor(-math.inf))

    @property
    def log_discount(self) -> float:
        """The log of the discount factor per decision."""
        return -TYPICAL_VALUE_GAIN_NATS / self.spec.typical_decision_count

    def make_state_action_inputs(
        self,
        first_features: np.ndarray,
        pooled_features: np.ndarray,
        states: np.ndarray,
        displacements: np.ndarray | None,
    ) -> Tensor:
        """Build the state-action encoder's input [rows, input_dim].

        `first_features` is [cameras, pooled_dim], `pooled_features` [rows, cameras, pooled_dim] and `states` [rows,
        state_dim]. `displacements` [rows, action_dim] is the arm's motion until the next decision, in state units. The
        last input is 1 if `displacements` is given, and otherwise 0.
        """
        changes = self.change_pca((pooled_features - first_features).reshape(len(pooled_features), -1))
        has_action = displacements is not None
        proprio = torch.tensor(
            np.hstack(
                [states, np.zeros((len(states), self.spec.action_dim)) if displacements is None else displacements]
            )
        )
        proprio = (proprio.to(changes) - self.proprio_statistics[0]) / self.proprio_statistics[1]
        proprio[:, self.spec.state_dim :] *= has_action
        scene = self.scene_pca(first_features.ravel()).expand(len(proprio), -1)
        return torch.cat([changes, scene, proprio, torch.full_like(proprio[:, :1], has_action)], 1)

    def make_goal_inputs(self, text_embedding: np.ndarray, object_positions: np.ndarray | None) -> Tensor:
        """Build the goal encoder's input [goal_dim]. The arguments are as in `ValueInputs`."""
        text_features = self.text_pca(text_embedding)
        return torch.cat(
            [
                text_features,
                torch.tensor(
                    encode_object_positions(object_positions, self.spec.prompt_image_count, self.spec.camera_count)
                ).to(text_features),
            ]
        )

    def forward(self, goals: Tensor, state_actions: Tensor) -> Tensor:
        """Return the value [goals, rows] in nats of each of `state_actions` [rows, input_dim] under each goal."""
        return (
            self.log_scale.exp()
            * normalize(self.goal_encoder(goals))
            @ normalize(self.state_action_encoder(state_actions)).T
        )

    @torch.no_grad()
    def compute_values(self, inputs: ValueInputs) -> np.ndarray:
        """Return the state value [frames] in nats at each frame of `inputs`."""
        state_actions = self.make_state_action_inputs(
            inputs.pooled_features[0], inputs.pooled_features, inputs.states, None
        )
        return (
            self(self.make_goal_inputs(inputs.text_embedding, inputs.object_positions)[None], state_actions)[0]
            .cpu()
            .numpy()
        )

    @torch.no_grad()
    def select_best_action(self, inputs: ValueInputs, displacements: np.ndarray) -> int:
        """Return the index of the best of `displacements` [candidates, action_dim] at the last frame of `inputs`."""
        pooled_features, states = (
            np.repeat(rows[-1:], len(displacements), 0) for rows in (inputs.pooled_features, inputs.states)
        )
        state_actions = self.make_state_action_inputs(inputs.pooled_features[0], pooled_features, states, displacements)
        return int(
            self(self.make_goal_inputs(inputs.text_embedding, inputs.object_positions)[None], state_actions).argmax()
        )

    def compute_progress(self, values: np.ndarray) -> np.ndarray:
        """Convert an episode's `values` [frames] to progress [frames] in [0, 1]."""
        return np.clip((values - values[0]) / float(self.value_range), 0, 1)
