"""An action head that turns noise into a chunk by flow matching (arXiv 2210.02747), as in pi0."""

import torch
from torch import Tensor, nn

EULER_STEPS = 4


class FlowHead(nn.Module):
    """A chunk is its mean velocity [action_dim], followed by each tick's residual from that mean.

    The critics' action is therefore its first `action_dim` values, and noise in those alone is enough to steer it.
    """

    def __init__(self, observation_dim: int, action_dim: int, chunk_ticks: int, hidden_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim
        self.chunk_dim = (1 + chunk_ticks) * action_dim
        # The observation is embedded once, and not at every Euler step.
        self.context = nn.Sequential(
            nn.Linear(observation_dim, hidden_dim),
            nn.LayerNorm(hidden_dim),
            nn.SiLU(),
            nn.Linear(hidden_dim, hidden_dim),
        )
        self.embed = nn.Linear(self.chunk_dim + 1, hidden_dim)
        self.head = nn.Sequential(
            nn.SiLU(), nn.Linear(hidden_dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, self.chunk_dim)
        )

    def _compute_vector_field(self, context: Tensor, chunks: Tensor, times: Tensor) -> Tensor:
        """The network predicts the flow's end point, which unlike the noise lies in a space that it can span."""
        end_points: Tensor = self.head(context + self.embed(torch.cat([chunks, times], 1)))
        return (end_points - chunks) / (1 - times)

    def compute_loss(self, observations: Tensor, chunks: Tensor) -> Tensor:
        """Return the loss [batch] on `chunks` [batch, chunk_dim].

        Times are sampled mostly near the noise, and weighted so that those near the end do not dominate.
        """
        noise = torch.randn_like(chunks)
        times = 0.999 * (1 - torch.rand_like(chunks[:, :1]) ** (1 / 1.5))
        vector_field = self._compute_vector_field(self.context(observations), torch.lerp(noise, chunks, times), times)
        errors = ((1 - times) * (vector_field - (chunks - noise))).square()
        return errors[:, : self.action_dim].sum(1) + self.action_dim * errors[:, self.action_dim :].mean(1)

    def forward(self, observations: Tensor, noise: Tensor | None = None) -> Tensor:
        """Map `noise` [batch, action_dim] to chunks [batch, 1 + chunk_ticks, action_dim]. All other noise is zero."""
        noise = torch.zeros_like(observations[:, : self.action_dim]) if noise is None else noise
        chunks = nn.functional.pad(noise, (0, self.chunk_dim - self.action_dim))
        context = self.context(observations)
        for step in range(EULER_STEPS):
            times = torch.full_like(chunks[:, :1], step / EULER_STEPS)
            chunks = chunks + self._compute_vector_field(context, chunks, times) / EULER_STEPS
        return chunks.unflatten(1, (-1, self.action_dim))

    def compute_velocity(self, observations: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the mean velocity [batch, action_dim] of each chunk."""
        return self(observations, noise)[:, 0]
