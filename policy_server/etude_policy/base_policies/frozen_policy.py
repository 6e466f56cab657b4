"""One interface to every kind of base policy, with validation of its actions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from etude_core.errors import EtudeError
from etude_core.plugins.process import PluginProcess
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.schema.robot_spec import RobotSpec
from etude_policy.base_policies.openpi_client import OpenpiClient

FIRST_REQUEST_TIMEOUT_FACTOR = 12  # multiplies the timeout, since a model may compile at its first request


class _PolicyBackend(Protocol):
    def act(
        self, images: Mapping[str, np.ndarray], state: np.ndarray, instruction: str, timeout_s: float
    ) -> object: ...

    def close(self) -> None: ...


class _PluginBackend:
    def __init__(self, base_spec: BasePolicySpec, robot_spec: RobotSpec, directory: Path, device: str) -> None:
        class_reference = base_spec.source
        options = dict[str, object]()
        if base_spec.kind == "lerobot":
            class_reference = f"{Path(__file__).with_name('lerobot_checkpoint.py')}:Checkpoint"
            cameras = [camera.name for camera in robot_spec.cameras]
            options = {
                "path": base_spec.source,
                "device": device,
                "cameras": cameras,
                "inputs": base_spec.input_mapping,
            }
        self._plugin_arguments = f"The base {base_spec.source}", class_reference, options, base_spec.python, directory
        self._plugin: PluginProcess | None = None

    def act(self, images: Mapping[str, np.ndarray], state: np.ndarray, instruction: str, timeout_s: float) -> object:
        if not (self._plugin and self._plugin.is_alive):
            self.close()
            try:
                self._plugin = PluginProcess(*self._plugin_arguments)
            except EtudeError as error:
                hint = " Pass --python, naming a Python that has it." if "No module named" in str(error) else ""
                raise EtudeError(f"{error}{hint}") from error
        return self._plugin.call("act", dict(images), state, instruction, timeout_s=timeout_s)

    def close(self) -> None:
        if self._plugin:
            self._plugin.close()


class FrozenPolicy:
    """A base policy that starts or connects at its first request, and again after a failure."""

    def __init__(self, base_spec: BasePolicySpec, robot_spec: RobotSpec, directory: Path, device: str) -> None:
        base_spec.check_weights_unchanged()
        self._base_spec = base_spec
        self._action_dim = len(robot_spec.action_space.names)
        self._is_warmed_up = False
        self._backend: _PolicyBackend = (
            OpenpiClient(base_spec, robot_spec)
            if base_spec.kind == "openpi"
            else _PluginBackend(base_spec, robot_spec, directory, device)
        )

    def act(self, images: Mapping[str, np.ndarray], state: np.ndarray, instruction: str) -> np.ndarray:
        """Return actions [ticks, axes], the first of which is for the time of the observation.

        `images` are RGB uint8 [height, width, 3] by camera, and `state` is [state_dim].
        """
        timeout_s = self._base_spec.timeout_s * (1 if self._is_warmed_up else FIRST_REQUEST_TIMEOUT_FACTOR)
        actions = np.asarray(self._backend.act(images, state.astype(np.float32), instruction, timeout_s))
        self._is_warmed_up = True
        if actions.ndim != 2 or actions.shape[1] != self._action_dim or not len(actions):
            raise EtudeError(
                f"The base {self._base_spec.source} gives actions of shape {list(actions.shape)}, "
                f"and this robot takes [ticks, {self._action_dim}]."
            )
        if actions.dtype.kind not in "iuf" or not np.isfinite(actions).all():
            raise EtudeError(f"The base {self._base_spec.source} gives actions that are not finite numbers.")
        return actions.astype(float)

    def close(self) -> None:
        """Stop the plugin process or close the connection."""
        self._backend.close()
