"""The table as an arm, a camera, a scene and a scripted demonstrator, in lock-step."""

import mujoco
import numpy as np

from benchmarks.environments.tabletop import scene
from benchmarks.environments.tabletop.objects import (
    MAX_DISTRACTOR_DISPLACEMENT_M,
    SEEN_OBJECTS,
    SUCCESS_DISTANCE_M,
    sample_object_poses,
)
from etude_core.noise import CorrelatedNoise
from etude_core.schema.episode_records import SceneSeed
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, RobotSpec
from etude_robot.control.clocks import LockStepClock
from etude_robot.interfaces import ArmReading, Frame, Rig

ACTION_AXES = ("x", "y", "z")
ACTION_SCALE_M = 0.006  # per tick
CAMERA = CameraSpec("front", 320, 320)
ROBOT_SPEC = RobotSpec(
    kind="tabletop",
    rate_hz=40.0,
    cameras=(CAMERA,),
    state_names=ACTION_AXES,
    action_space=DeltaActionSpace(ACTION_AXES, (ACTION_SCALE_M,) * 3),
    chunk_ticks=6,
    lead_ticks=1,
)
MIN_POSITION_M = (-0.3, -0.25, 0.0)  # of the hand
MAX_POSITION_M = (0.3, 0.3, 0.2)
APPROACH_DISTANCE_M = 0.065  # behind the object, where the scripted demonstrator descends
APPROACH_HEIGHT_M = 0.1  # until it descends


class TabletopEnvironment:
    fault = None

    def __init__(self, clock: LockStepClock) -> None:
        self._clock = clock
        self._renderer: mujoco.Renderer | None = None
        self.reset_scene(SceneSeed(SEEN_OBJECTS[0].task, 0))

    def reset_scene(self, scene_seed: SceneSeed) -> None:
        if self._renderer:
            self._renderer.close()
        object_poses = sample_object_poses(scene_seed)
        self._model = scene.build_model(object_poses, CAMERA.width)
        self._data = mujoco.MjData(self._model)
        self._target_start_m = object_poses[0][1][:2]
        self._hand_position = self._data.mocap_pos[0]
        mujoco.mj_forward(self._model, self._data)
        self._renderer = mujoco.Renderer(self._model, CAMERA.height, CAMERA.width)
        self._action_noise = CorrelatedNoise(len(ACTION_AXES), scene_seed.seed) if scene_seed.random_actions else None

    def check_success(self) -> bool:
        offsets_m = self._data.qpos.reshape(-1, 2)
        return bool(offsets_m[0, 1] > SUCCESS_DISTANCE_M and abs(offsets_m[1:]).max() < MAX_DISTRACTOR_DISPLACEMENT_M)

    def read(self) -> ArmReading:
        return ArmReading(self._hand_position.copy(), self._clock.now())

    def get_state_at(self, time: float) -> np.ndarray:
        return self._hand_position.copy()

    def disable_torque(self, interrupted: bool) -> bool:
        return True

    def send(self, action: np.ndarray) -> None:
        self._hand_position[:] = np.clip(self._hand_position + ACTION_SCALE_M * action, MIN_POSITION_M, MAX_POSITION_M)
        mujoco.mj_step(self._model, self._data, 4)

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        if not (required and self._renderer):
            return {}
        self._renderer.update_scene(self._data, CAMERA.name)
        return {CAMERA.name: Frame(self._renderer.render(), self._clock.now())}

    def get_action(self) -> np.ndarray:
        if self._action_noise:
            return np.tanh(2 * self._action_noise.sample())
        dx_m, dy_m = self._target_start_m - self._hand_position[:2]
        is_aligned = abs(dx_m) < 0.015 and dy_m < APPROACH_DISTANCE_M + 0.015
        if is_aligned and self._hand_position[2] < 0.015:
            return np.clip([dx_m / ACTION_SCALE_M / 3, 1, -self._hand_position[2] / ACTION_SCALE_M], -1, 1)
        action = (
            np.array([dx_m, dy_m - APPROACH_DISTANCE_M, APPROACH_HEIGHT_M * (not is_aligned) - self._hand_position[2]])
            / ACTION_SCALE_M
            / 3
        )
        return action / max(1, abs(action).max())

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: a script has no leader arm."""


def open_rig() -> Rig:
    clock = LockStepClock(ROBOT_SPEC.rate_hz)
    environment = TabletopEnvironment(clock)
    return Rig(
        "tabletop", ROBOT_SPEC, clock, arm=environment, cameras=environment, teleoperator=environment, scene=environment
    )
