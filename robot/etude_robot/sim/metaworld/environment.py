"""Meta-World's Sawyer as an arm, its cameras, a scene and a scripted demonstrator."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import metaworld.env_dict
import metaworld.policies
import mujoco
import numpy as np

from etude_core.noise import CorrelatedNoise
from etude_core.schema.episode_records import SceneSeed
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, RobotSpec, compute_chunk_ticks
from etude_core.transport.service import RobotOptions
from etude_robot.control.clocks import Clock, LockStepClock
from etude_robot.interfaces import ArmReading, Frame, Rig
from etude_robot.sim.camera_disturbance import CameraDisturbance


@dataclass(frozen=True)
class _Camera:
    model_name: str  # in Meta-World's MuJoCo model
    size_px: int  # the side of the square image
    is_upside_down: bool


_CAMERAS = {
    "corner": _Camera("corner2", size_px=224, is_upside_down=True),
    "wrist": _Camera("gripperPOV", size_px=112, is_upside_down=False),
    "corner4": _Camera("corner4", size_px=224, is_upside_down=True),  # at the position that IBRL uses
}
TASK_NAMES = [name.removesuffix("-v3") for name in metaworld.env_dict.ALL_V3_ENVIRONMENTS]
ACTION_AXES = ("x", "y", "z", "grip")
RATE_HZ = 80.0
DEFAULT_CHUNK_TICKS = 6
OBJECT_MOVE_STEP = 8  # of the `object_moved` disturbance
OBJECT_MOVE_DISTANCE_M = 0.05

_REACHABLE_LOW_M = (-0.3, 0.5)  # x and y on the table
_REACHABLE_HIGH_M = (0.3, 0.85)
_PREVIEW_PERIOD_S = 0.09  # between frames that only the operator needs
_CORNER_FIELD_OF_VIEW_DEG = 28.0  # matches ReWiND's 224 px crop of a 480 px, 60 degree view
_DISABLED_RENDER_FLAGS = (
    mujoco.mjtRndFlag.mjRND_SHADOW,
    mujoco.mjtRndFlag.mjRND_REFLECTION,
    mujoco.mjtRndFlag.mjRND_SKYBOX,
)


def make_robot_spec(camera_names: Sequence[str] = ("corner",), decision_period_s: float = 0.0) -> RobotSpec:
    """Return the spec for the lock-step clock. A `decision_period_s` of 0 selects `DEFAULT_CHUNK_TICKS`."""
    return RobotSpec(
        kind="metaworld",
        rate_hz=RATE_HZ,
        cameras=tuple(CameraSpec(name, _CAMERAS[name].size_px, _CAMERAS[name].size_px) for name in camera_names),
        state_names=ACTION_AXES,
        action_space=DeltaActionSpace(ACTION_AXES, action_scale=(0.01, 0.01, 0.01, 0.0)),
        chunk_ticks=compute_chunk_ticks(RATE_HZ, decision_period_s) if decision_period_s else DEFAULT_CHUNK_TICKS,
        lead_ticks=1,
    )


def _make_environment(task: str) -> Any:
    environment = metaworld.env_dict.ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    # `set_task` would unpickle one fixed layout. These fields give a seeded layout at each reset instead.
    environment._set_task_called = True
    environment.seeded_rand_vec = True
    environment._freeze_rand_vec = False
    environment._partially_observable = False
    del environment.sawyer_observation_space  # cached with the goal clipped to zero, but the demonstrator needs it
    environment.max_path_length = math.inf  # the control loop enforces the time limit
    environment.model.vis.quality.offsamples = 0
    environment.model.vis.quality.shadowsize = 0
    environment.model.camera(_CAMERAS["corner"].model_name).fovy = _CORNER_FIELD_OF_VIEW_DEG
    return environment


def _generate_random_actions(seed: int) -> Iterator[np.ndarray]:
    noise = CorrelatedNoise(len(ACTION_AXES), seed)
    while True:
        yield from [np.tanh(1.2 * noise.sample())] * DEFAULT_CHUNK_TICKS


class MetaWorldEnvironment:
    """Implements `Arm`, `Cameras`, `Teleoperator` and `Scene` for one Meta-World task at a time."""

    fault = None

    def __init__(self, clock: Clock, task: str, camera_names: Sequence[str] = ("corner",)) -> None:
        self._clock = clock
        self._cameras = {name: _CAMERAS[name] for name in camera_names}
        self._last_render_time = -math.inf
        self._load_task(task)
        self.reset_scene(SceneSeed(task, 0))

    def _load_task(self, task: str) -> None:
        self._task = task
        self._environment = _make_environment(task)
        self._scripted_policy = metaworld.policies.ENV_POLICY_MAP[f"{task}-v3"]()
        sizes_px = {camera.size_px for camera in self._cameras.values()}
        self._renderers = {size: mujoco.Renderer(self._environment.model, size, size) for size in sizes_px}
        for renderer in self._renderers.values():
            for flag in _DISABLED_RENDER_FLAGS:
                renderer.scene.flags[flag] = False

    def reset_scene(self, scene_seed: SceneSeed) -> None:
        if scene_seed.task != self._task:
            for renderer in self._renderers.values():
                renderer.close()
            self._load_task(scene_seed.task)
        self._environment.seed(scene_seed.seed)
        self._environment.reset()
        # Some tasks move their objects after their last physics step; the first frame would show the old positions.
        mujoco.mj_forward(self._environment.model, self._environment.data)
        self._scene_seed = scene_seed
        self._full_state = self._environment._get_obs()
        self._has_succeeded = False
        self._step_count = 0
        self._rendered_step_count = 0
        self._camera_disturbance = CameraDisturbance(scene_seed)
        self._random_actions = _generate_random_actions(scene_seed.seed) if scene_seed.random_actions else None
        direction = np.random.default_rng(scene_seed.seed).standard_normal(3)
        self._target_offset_m = scene_seed.target_offset_m * direction / np.linalg.norm(direction)

    def check_success(self) -> bool | None:
        """Return None on a real-time clock, where the operator labels episodes as on a real arm."""
        return self._has_succeeded if self._clock.is_lock_step else None

    def read(self) -> ArmReading:
        # The hand and the gripper only: the rest of the full state describes objects and goals.
        return ArmReading(self._full_state[: len(ACTION_AXES)].copy(), self._clock.now())

    def get_state_at(self, time: float) -> np.ndarray:
        return self.read().state

    def disable_torque(self, interrupted: bool) -> bool:
        return True

    def send(self, action: np.ndarray) -> None:
        if self._scene_seed.disturbance == "object_moved" and self._step_count == OBJECT_MOVE_STEP:
            self._move_free_object()
        self._full_state, _, _, _, info = self._environment.step(action)
        self._has_succeeded = bool(info["success"])
        self._step_count += 1

    def _move_free_object(self) -> None:
        """Move the first free body, if there is one, in a random horizontal direction that keeps it within reach."""
        model = self._environment.model
        angles_rad = np.random.default_rng(self._scene_seed.seed).uniform(0, 2 * np.pi, 32)
        offsets_m = OBJECT_MOVE_DISTANCE_M * np.column_stack([np.cos(angles_rad), np.sin(angles_rad)])
        for address in model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE][:1]:
            position_m = self._environment.data.qpos[address : address + 2]
            candidates_m = position_m + offsets_m
            excess_m = np.abs(candidates_m - candidates_m.clip(_REACHABLE_LOW_M, _REACHABLE_HIGH_M)).sum(1)
            position_m[:] = candidates_m[excess_m.argmin()]

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        now = self._clock.now()
        if self._clock.is_lock_step:
            is_due = self._scene_seed.record_every_tick and self._step_count > self._rendered_step_count
        else:
            is_due = now >= self._last_render_time + _PREVIEW_PERIOD_S
        if not (required or is_due):
            return {}
        self._last_render_time = now
        self._rendered_step_count = self._step_count
        return {name: Frame(self._render_image(name), self._clock.now()) for name in self._cameras}

    def _render_image(self, camera_name: str) -> np.ndarray:
        camera = self._cameras[camera_name]
        renderer = self._renderers[camera.size_px]
        renderer.update_scene(self._environment.data, camera.model_name)
        image = renderer.render()
        upright_image = np.ascontiguousarray(image[::-1, ::-1] if camera.is_upside_down else image)
        return self._camera_disturbance.disturb_image(camera_name, upright_image)

    def get_action(self) -> np.ndarray:
        if self._random_actions:
            return next(self._random_actions)
        offset_state = self._full_state.copy()
        offset_state[:3] += self._target_offset_m
        with warnings.catch_warnings(action="ignore"):  # the scripts warn that their actions will be clipped
            return np.asarray(self._scripted_policy.get_action(offset_state))

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: a script has no leader arm."""


def open_rig(options: RobotOptions) -> Rig:
    """Create the lock-step rig. `options.simulator["cameras"]` holds the camera names, separated by commas."""
    camera_names = options.simulator.get("cameras", "corner").split(",")
    spec = make_robot_spec(camera_names, options.decision_period_s)
    clock = LockStepClock(spec.rate_hz)
    environment = MetaWorldEnvironment(clock, "reach", camera_names)
    return Rig("sim", spec, clock, arm=environment, cameras=environment, teleoperator=environment, scene=environment)
