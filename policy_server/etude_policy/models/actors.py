"""The actor networks. Each outputs the velocity of the next chunk, which is the action that the critics score."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

LOG_STD_RANGE = (-2.5, 0.0)  # of the noise before tanh, at a noise scale of 1
INITIAL_STD_LOGIT = 1.5
MAX_RESIDUAL = 1.0  # before tanh
MAX_ATANH_INPUT = 0.9  # beyond it, tanh is too flat for a residual to have an effect
MAX_STEERING_STD = 2.0  # of the flow's noise


def make_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    """Return a perceptron with two hidden layers, each with LayerNorm and ReLU."""
    return nn.Sequential(
        nn.Linear(input_dim, hidden_dim),
        nn.LayerNorm(hidden_dim),
        nn.ReLU(True),
        nn.Linear(hidden_dim, hidden_dim),
        nn.LayerNorm(hidden_dim),
        nn.ReLU(True),
        nn.Linear(hidden_dim, output_dim),
    )


class Actor(nn.Module):
    """A tanh Gaussian over the velocity [action_dim], as a fraction of the maximum speed."""

    is_pretrained = True  # if False, its mean is zero until practice
    action_mask: Tensor  # [action_dim]: 0 for a frozen axis, and otherwise 1
    noise_mask: Tensor  # [action_dim]: multiplies the noise

    def __init__(self, observation_dim: int, action_dim: int, hidden_dim: int, noise_scale: float = 1.0) -> None:
        super().__init__()
        self._log_noise_scale = math.log(noise_scale)
        self.observation_dim = observation_dim
        self.action_dim = action_dim
        self.hidden_dim = hidden_dim
        self.net = make_mlp(observation_dim, hidden_dim, 2 * action_dim)
        self.register_buffer("action_mask", torch.ones(action_dim), persistent=False)
        self.register_buffer("noise_mask", torch.ones(action_dim), persistent=False)
        # IQL does not train the standard deviation, so practice starts with the same noise in every state.
        with torch.no_grad():
            self.net.get_parameter("6.weight")[action_dim if self.is_pretrained else 0 :] = 0
            self.net.get_parameter("6.bias")[:action_dim] *= self.is_pretrained
            self.net.get_parameter("6.bias")[action_dim:] = INITIAL_STD_LOGIT

    def forward(self, observations: Tensor, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation before tanh, each [batch, action_dim].

        `dropout` is the probability of dropping a hidden unit, for training.
        """
        features = observations
        for layer in self.net:
            features = layer(features)
            if dropout and isinstance(layer, nn.ReLU):
                features = features * (torch.rand_like(features) > dropout) / (1 - dropout)
        mean, std_logits = features.chunk(2, -1)
        low, high = LOG_STD_RANGE
        return mean * self.action_mask, self._log_noise_scale + low + (high - low) * std_logits.sigmoid()

    def sample_pre_tanh(self, observations: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """Return the sample [batch, action_dim] that standard normal `noise` gives, before tanh."""
        mean, log_std = self(observations)
        return mean + noise * self.noise_mask * log_std.exp()

    def compute_velocity(self, observations: Tensor, pre_tanh: Tensor) -> Tensor:
        """Map the sample `pre_tanh` [batch, action_dim] to a velocity in [-1, 1]."""
        return pre_tanh.tanh()

    def select_action(self, observations: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """Return the velocity [batch, action_dim] for `observations` [batch, observation_dim]."""
        return self.compute_velocity(observations, self.sample_pre_tanh(observations, noise))


class ResidualActor(Actor):
    """Adds a bounded residual to a frozen policy's velocity."""

    is_pretrained = False

    def __init__(
        self,
        observation_dim: int,
        action_dim: int,
        hidden_dim: int,
        noise_scale: float,
        base_action_function: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(observation_dim, action_dim, hidden_dim, noise_scale)
        self._base_action_function = base_action_function

    def forward(self, observations: Tensor, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        mean, log_std = super().forward(observations, dropout)
        return MAX_RESIDUAL * mean.tanh(), log_std

    def compute_velocity(self, observations: Tensor, pre_tanh: Tensor) -> Tensor:
        """Add the residual before a tanh, so that its effect fades toward the speed limit."""
        with torch.no_grad():
            base_action = self._base_action_function(observations).clamp(-1, 1)
        base_pre_tanh = base_action.clamp(-MAX_ATANH_INPUT, MAX_ATANH_INPUT).atanh()
        return (base_action + ((base_pre_tanh + pre_tanh).tanh() - base_pre_tanh.tanh())).clamp(-1, 1)


class NoiseSteeringActor(Actor):
    """Selects the noise that a frozen flow head starts from (DSRL, arXiv 2506.15799).

    Gradients pass through the flow, so the critics score its velocity and not its noise. Demonstrations and
    interventions, which have no noise, can then train them.
    """

    is_pretrained = False

    def __init__(
        self,
        observation_dim: int,
        action_dim: int,
        hidden_dim: int,
        noise_scale: float,
        flow_function: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(observation_dim, action_dim, hidden_dim, noise_scale)
        self._flow_function = flow_function

    def compute_velocity(self, observations: Tensor, pre_tanh: Tensor) -> Tensor:
        return self._flow_function(observations, MAX_STEERING_STD * pre_tanh.tanh()).clamp(-1, 1)
