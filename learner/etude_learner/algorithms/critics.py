"""An ensemble of Q-functions, and its target network."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from etude_policy.models.actors import Actor

SCENE_PROGRESS_SCALE = 3.0  # gives that input a standard deviation of about 1, as the others have


class _MlpEnsemble(nn.Module):
    """Perceptrons with LayerNorm that run as one batch, since at this size a call costs more than its arithmetic."""

    identity_affine: Tensor

    def __init__(self, member_count: int, layer_sizes: tuple[int, ...]) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(layer_sizes))
        self.weights = nn.ParameterList(
            (2 * torch.rand(member_count, *shape) - 1) / shape[0] ** 0.5 for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(member_count, 1, output_dim) for _, output_dim in shapes)
        # Without a gain and a bias, torch's layer_norm takes a slower path.
        identity_affine = torch.tensor([[1.0], [0.0]]).repeat(1, layer_sizes[1])
        self.register_buffer("identity_affine", identity_affine, persistent=False)
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [batch, input_dim] to one scalar for each member, [member, batch]."""
        *hidden_layers, (output_weight, output_bias) = self._layers
        ones, zeros = self.identity_affine
        features = inputs.expand(len(output_bias), -1, -1)
        for weight, bias in hidden_layers:
            features = layer_norm(torch.baddbmm(bias, features, weight), ones.shape, ones, zeros).relu_()
        return torch.baddbmm(output_bias, features, output_weight)[..., 0]


class CriticEnsemble(nn.Module):
    """`num_critics` Q-functions of the same width as `actor`, on its device."""

    def __init__(self, actor: Actor, num_critics: int) -> None:
        super().__init__()
        input_dim = actor.observation_dim + 1 + actor.action_dim
        self.online = _MlpEnsemble(num_critics, (input_dim, actor.hidden_dim, actor.hidden_dim, 1))
        self.online.to(next(actor.parameters()).device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self._target_parameters = list(self.target.parameters())
        self._online_parameters = list(self.online.parameters())

    @staticmethod
    def _concatenate_inputs(observations: Tensor, scene_progress: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([observations, SCENE_PROGRESS_SCALE * scene_progress[:, None], actions], 1)

    def forward(self, observations: Tensor, scene_progress: Tensor, actions: Tensor) -> Tensor:
        """Return Q-values [num_critics, batch]. The arguments are the columns of a `TransitionBatch`."""
        return self.online(self._concatenate_inputs(observations, scene_progress, actions))

    @torch.no_grad()
    def compute_target_q(self, observations: Tensor, scene_progress: Tensor, actions: Tensor) -> Tensor:
        """Return the minimum [batch] over two target critics, drawn at random if there are more (arXiv 2101.05982)."""
        q_values: Tensor = self.target(self._concatenate_inputs(observations, scene_progress, actions))
        if len(q_values) > 2:
            q_values = q_values[torch.rand_like(q_values[:, 0]).topk(2).indices]
        return q_values.amin(0)

    @torch.no_grad()
    def update_target_network(self, tau: float) -> None:
        """Move each target parameter toward its online parameter by the fraction `tau` in (0, 1]."""
        torch._foreach_lerp_(self._target_parameters, self._online_parameters, tau)  # type: ignore[arg-type]
