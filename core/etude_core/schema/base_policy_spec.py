"""The specification of a base policy: a frozen external policy whose actions Etude corrects."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from etude_core.errors import EtudeError

# "flow" is fine-tuned with residual RL, and "dsrl" by steering its input noise.
PolicyHead = Literal["direct", "flow", "dsrl"]


class BasePolicySpec(Struct, frozen=True):
    """Where a base policy comes from and how it is called."""

    kind: Literal["lerobot", "openpi", "plugin"]
    source: str  # a checkpoint directory, a server URL or a class reference
    python: str = ""  # the executable that runs a checkpoint or a class; empty for Etude's own
    # The base policy's input key for each of the robot's cameras, or for its state.
    input_mapping: dict[str, str] = msgspec.field(default_factory=dict, name="inputs")
    timeout_s: float = msgspec.field(default=5.0, name="patience")  # for one inference request
    weights_fingerprint: str = msgspec.field(default="", name="weights")  # empty unless `kind` is "lerobot"

    def check_weights_unchanged(self) -> None:
        """Raise `EtudeError` if the checkpoint no longer matches `weights_fingerprint`.

        A residual that was trained for one base policy is invalid for another.
        """
        if self.weights_fingerprint and self.weights_fingerprint != compute_checkpoint_fingerprint(Path(self.source)):
            raise EtudeError(f"The base {self.source} has changed or is missing; run `etude train --base` again.")


def compute_checkpoint_fingerprint(checkpoint: Path) -> str:
    """Hash the first 4 KiB of every MiB of the weights, so that a large model is not read twice."""
    digest = hashlib.sha256()
    for path in sorted(checkpoint.glob("*.safetensors")):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, 2**20):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
