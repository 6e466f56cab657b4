"""gym-aloha's two-arm cube transfer for `etude demo --env`, with a scripted expert and small images.

The physics, the layouts, the success test and the time limit are gym-aloha's own. docs/demo.md has the installation.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gym_aloha.constants import ACTIONS, FPS
from gym_aloha.env import AlohaEnv

from benchmarks.environments.aloha_expert import plan_cube_transfer

TIME_LIMIT_STEPS = 300
IMAGE_SIZE_PX = 112
# Vertical fields of view. The top camera's own 78 degrees would make the cube 3 px wide at this image size.
CAMERA_FIELDS_OF_VIEW_DEG = {"top": 42.0, "right_wrist": 40.0}
GRIPPER_AXES = (6, 13)
ARM_ACTUATORS = (slice(0, 6), slice(8, 14))

_DISABLED_RENDER_FLAGS = (
    mujoco.mjtRndFlag.mjRND_SHADOW,
    mujoco.mjtRndFlag.mjRND_REFLECTION,
    mujoco.mjtRndFlag.mjRND_SKYBOX,
)


def _fix_camera_to_body(model: mujoco.MjModel, camera_name: str) -> None:
    """Keep the camera's orientation in its body's frame. In gym-aloha, its image flips when it looks straight down."""
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    camera = model.camera(camera_name)
    body_rotation = data.xmat[camera.bodyid[0]].reshape(3, 3)
    camera_rotation = data.cam_xmat[camera.id].reshape(3, 3)
    mujoco.mju_mat2Quat(camera.quat, (body_rotation.T @ camera_rotation).ravel())
    camera.mode = mujoco.mjtCamLight.mjCAMLIGHT_FIXED


class LazyImages(Mapping[str, np.ndarray]):
    """Renders a camera's image when it is first read, which must be before the environment's next step."""

    def __init__(self, render_image: Callable[[str], np.ndarray]) -> None:
        self._render_image = functools.cache(render_image)

    def __getitem__(self, camera: str) -> np.ndarray:
        if camera not in CAMERA_FIELDS_OF_VIEW_DEG:
            raise KeyError(camera)
        return self._render_image(camera)

    def __iter__(self) -> Iterator[str]:
        return iter(CAMERA_FIELDS_OF_VIEW_DEG)

    def __len__(self) -> int:
        return len(CAMERA_FIELDS_OF_VIEW_DEG)


class CubeTransferEnvironment(gymnasium.Env[dict[str, Any], np.ndarray]):  # type: ignore[misc]
    def __init__(self) -> None:
        self.metadata = {"render_fps": FPS, "axis_names": ACTIONS, "gripper_axes": GRIPPER_AXES}
        self._aloha = AlohaEnv("transfer_cube", obs_type="pixels_agent_pos")
        task = self._aloha._env.task
        # The task's own method renders three 640x480 images at every step.
        task.get_observation = lambda physics: {"qpos": task.get_qpos(physics), "images": {"top": np.zeros(0)}}
        self._data = self._aloha._env.physics.data.ptr
        model = self._aloha._env.physics.model.ptr
        model.vis.quality.offsamples = 0
        model.vis.quality.shadowsize = 0
        for camera, field_of_view_deg in CAMERA_FIELDS_OF_VIEW_DEG.items():
            model.camera(camera).fovy = field_of_view_deg
        _fix_camera_to_body(model, "right_wrist")
        self._renderer = mujoco.Renderer(model, IMAGE_SIZE_PX, IMAGE_SIZE_PX)
        for flag in _DISABLED_RENDER_FLAGS:
            self._renderer.scene.flags[flag] = False
        # gym-aloha declares [-1, 1], although its actions are joint angles in rad that exceed that.
        limits = np.vstack([np.vstack([model.actuator_ctrlrange[arm], (0, 1)]) for arm in ARM_ACTUATORS])
        self.action_space = gymnasium.spaces.Box(limits[:, 0], limits[:, 1], dtype=np.float64)

    def _render_image(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self._data, camera)
        return np.asarray(self._renderer.render())

    def _make_observation(self, agent_pos: np.ndarray) -> dict[str, Any]:
        return {"pixels": LazyImages(self._render_image), "agent_pos": agent_pos}

    def _make_info(self, is_success: bool) -> dict[str, Any]:
        expert_action = self._expert_actions[min(self._step_count, len(self._expert_actions) - 1)]
        return {"is_success": is_success, "expert_action": expert_action}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        observation, _ = self._aloha.reset(seed=seed)
        self._step_count = 0
        self._expert_actions = plan_cube_transfer(observation["agent_pos"], self._data.body("box").xpos[:2])
        return self._make_observation(observation["agent_pos"]), self._make_info(is_success=False)

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self._aloha.step(action)
        self._step_count += 1
        truncated = self._step_count >= TIME_LIMIT_STEPS
        observation = self._make_observation(observation["agent_pos"])
        return observation, reward, terminated, truncated, self._make_info(info["is_success"])

    def close(self) -> None:
        self._renderer.close()


def make_environment() -> CubeTransferEnvironment:
    return CubeTransferEnvironment()
