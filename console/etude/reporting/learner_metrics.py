"""Writes the learner's losses, Q values, entropy and update rates to TensorBoard."""

import math
from pathlib import Path

from etude.reporting.scalar_writer import ScalarWriter
from etude_core.transport.messages import PolicyUpdate


class LearnerMetricsLog:
    """Appends `learner/NAME` scalars, whose step is the learner's update count.

    `directory` is the run's TensorBoard directory. The files go to its subdirectory `learner` and are never deleted,
    because these values cannot be recomputed from the episodes, as the `practice/*` curves are.
    """

    def __init__(self, directory: Path) -> None:
        self._writer = ScalarWriter(directory / "learner")

    def write_update(self, policy_update: PolicyUpdate) -> None:
        """Write each finite value of `policy_update.metrics` at the step `policy_update.update_count`."""
        for name, value in policy_update.metrics.items():
            if math.isfinite(value):
                self._writer.add_scalar(f"learner/{name}", value, policy_update.update_count)

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()
