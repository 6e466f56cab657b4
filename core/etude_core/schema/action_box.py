"""The bounds of a Gymnasium environment's actions, and the map between them and [-1, 1]."""

import numpy as np
from msgspec import Struct

from etude_core.schema.robot_spec import Vector

FORMAT_VERSION = 1
FILENAME = "action-box.json"  # in the workspace's cache; the robot process writes it when it starts
GYMNASIUM_ROBOT_KIND = "gymnasium"


class ActionBox(Struct, frozen=True):
    low: Vector
    high: Vector

    def normalize_actions(self, actions: np.ndarray) -> np.ndarray:
        """Map `actions` [..., axes] from the box to [-1, 1]."""
        return (2 * actions - np.add(self.high, self.low)) / np.subtract(self.high, self.low)

    def denormalize_actions(self, actions: np.ndarray) -> np.ndarray:
        """Map `actions` [..., axes] from [-1, 1] to the box."""
        return (actions * np.subtract(self.high, self.low) + np.add(self.high, self.low)) / 2
