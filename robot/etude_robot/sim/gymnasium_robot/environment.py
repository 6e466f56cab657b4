"""A Gymnasium environment as an arm, its cameras, a scene and a scripted demonstrator."""

from collections.abc import Mapping
from typing import Any

import cv2
import gymnasium
import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.episode_records import SceneEnding, SceneSeed
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace
from etude_robot.control.clocks import LockStepClock
from etude_robot.interfaces import ArmReading, Frame, Rig
from etude_robot.sim.camera_disturbance import CameraDisturbance
from etude_robot.sim.gymnasium_robot import contract
from etude_robot.sim.gymnasium_robot.loader import report_exceptions

_AGENT_POS = 'observation["agent_pos"]'


def _compute_reset_seed(scene_seed: int) -> int:
    """Hash `scene_seed` to 31 bits, because many environments reject larger seeds."""
    return int(np.random.SeedSequence(scene_seed).generate_state(1)[0] >> 1)


class GymnasiumRobot:
    """Implements `Arm`, `Cameras`, `Teleoperator` and `Scene`. Movements are mapped from [-1, 1] to the action box."""

    fault = None

    def __init__(
        self,
        environment: gymnasium.Env[Any, Any],
        has_position_actions: bool = False,
        requires_expert: bool = False,
        decision_period_s: float = 0.0,
    ) -> None:
        """Reset `environment` once, and raise `EtudeError` if it breaks the contract in docs/demo.md."""
        self._environment = environment
        self._requires_expert = requires_expert
        self._agent_pos_size: int | None = None
        self.action_box = contract.parse_action_box(getattr(environment, "action_space", None))
        self.reset_scene(SceneSeed("", 0))
        self._agent_pos_size = len(self._agent_pos)
        with report_exceptions("reading the images"):
            self._image_shapes = {name: contract.read_image(self._pixels, name).shape for name in self._pixels}
        self.spec = contract.make_robot_spec(
            box=self.action_box,
            metadata=environment.metadata,
            agent_pos=self._agent_pos,
            image_shapes=self._image_shapes,
            has_position_actions=has_position_actions,
            decision_period_s=decision_period_s,
        )
        self._has_movement_actions = isinstance(self.spec.action_space, DeltaActionSpace)
        self._clock = LockStepClock(self.spec.rate_hz)
        self.get_action()  # reports a missing or invalid expert action before the first episode

    def make_rig(self) -> Rig:
        """Return the rig whose devices are all this object."""
        return Rig(
            name="sim",
            spec=self.spec,
            clock=self._clock,
            arm=self,
            cameras=self,
            teleoperator=self,
            scene=self,
            get_scene_ending=lambda: self._ending,
        )

    def _store_observation(self, observation: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        self._agent_pos = contract.parse_vector(observation["agent_pos"], _AGENT_POS, self._agent_pos_size)
        self._pixels = observation["pixels"]  # read only when frames are needed, so it can render lazily
        self._info = info

    def reset_scene(self, scene_seed: SceneSeed) -> None:
        with report_exceptions("reset()"):
            result = self._environment.reset(seed=_compute_reset_seed(scene_seed.seed))
        contract.validate_result(result, "reset()", ("observation", "info"))
        self._store_observation(*result)
        self._has_succeeded = False
        self._ending: SceneEnding | None = None
        self._record_every_tick = scene_seed.record_every_tick
        self._has_unread_frames = False
        self._camera_disturbance = CameraDisturbance(scene_seed)

    def check_success(self) -> bool:
        return self._has_succeeded

    def read(self) -> ArmReading:
        padding = len(self.spec.state_names) - len(self._agent_pos)
        return ArmReading(np.pad(self._agent_pos, (0, padding)), self._clock.now())

    def get_state_at(self, time: float) -> np.ndarray:
        return self.read().state

    def disable_torque(self, interrupted: bool) -> bool:
        return True

    def send(self, action: np.ndarray) -> None:
        if self._has_movement_actions:
            action = self.action_box.denormalize_actions(action)
        with report_exceptions("step()"):
            result = self._environment.step(action.astype(self._environment.action_space.dtype))
        contract.validate_result(result, "step()", ("observation", "reward", "terminated", "truncated", "info"))
        observation, _, terminated, truncated, info = result
        if not isinstance(is_success := info.get("is_success"), bool | int | float | np.bool_ | np.number):
            description = "missing" if is_success is None else repr(is_success)
            raise contract.ContractError('info["is_success"]', description, "a bool after every step()")
        self._store_observation(observation, info)
        self._has_succeeded = bool(is_success)
        self._has_unread_frames = True
        if terminated or truncated:
            self._ending = "terminated" if terminated else "time_limit"

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        if not (required or (self._record_every_tick and self._has_unread_frames)):
            return {}
        self._has_unread_frames = False
        return {camera.name: Frame(self._read_image(camera), self._clock.now()) for camera in self.spec.cameras}

    def _read_image(self, camera: CameraSpec) -> np.ndarray:
        with report_exceptions("reading the images"):
            image = contract.read_image(self._pixels, camera.name, self._image_shapes[camera.name])
        # This also copies the image, whose memory the environment may reuse.
        image = cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        return self._camera_disturbance.disturb_image(camera.name, image)

    def get_action(self) -> np.ndarray | None:
        """Return the expert's action for the latest observation, or None if none is needed."""
        if not self._requires_expert or self._has_succeeded or self._ending:
            return None
        if "expert_action" not in self._info:
            raise EtudeError(
                '--env: info["expert_action"] is missing; return it from reset() and step(), '
                "or add demonstrations to the workspace with `etude import`."
            )
        action = contract.parse_vector(self._info["expert_action"], 'info["expert_action"]', len(self.action_box.low))
        return self.action_box.normalize_actions(action) if self._has_movement_actions else action

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: a script has no leader arm."""
