"""The Koch emulator's left arm as a lock-step Gymnasium environment, with no real time and no latency.

The scene, tasks, scripted policies, servo model, safety filter and lighting are the emulator's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from etude_robot.sim.headless_rendering import use_headless_rendering

with use_headless_rendering():
    from etude_robot.drivers.koch.calibration import JOINT_NAMES
    from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
    from etude_robot.emulators.common.lighting import LIGHTING_RANGES, sample_lighting
    from etude_robot.emulators.common.rendering import NOISE_OFFSET_COUNT, SceneRenderer
    from etude_robot.emulators.koch.kinematics import compute_tcp_position, solve_inverse_kinematics
    from etude_robot.emulators.koch.tasks import READY_POSE_RAD, TASKS
    from tests.support.koch_lockstep import RATE_HZ, LockstepKoch

TIME_LIMIT_S = 10
IMAGE_SIZE_PX = (160, 120)
CAMERAS = ("top", "wrist")
LEFT_ARM_TASKS = tuple(name for name, task in TASKS.items() if set(task.policies) == {"left"})
TOOL_LOW_MM = (20, -30, 5)
TOOL_HIGH_MM = (260, 310, 100)
MAX_TOOL_SPEED_MM_S = 250

type Observation = dict[str, Any]


class LazyImages(Mapping[str, np.ndarray]):
    """Images by camera, each rendered when it is first read. They stay valid after later steps and resets."""

    def __init__(self, cameras: Sequence[str], render_image: Callable[[str], np.ndarray]) -> None:
        self._images: dict[str, np.ndarray | None] = dict.fromkeys(cameras)
        self._render_image = render_image

    def __getitem__(self, camera: str) -> np.ndarray:
        image = self._images[camera]
        if image is None:
            image = self._images[camera] = self._render_image(camera)
        return image

    def __contains__(self, camera: object) -> bool:
        return camera in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)


class JointAxes:
    """The six joint angles in degrees."""

    def __init__(self, max_joint_speeds_deg_s: np.ndarray) -> None:
        self.names: tuple[str, ...] = JOINT_NAMES
        self.low, self.high = np.degrees(JOINT_RANGES_RAD).T
        self.max_speeds = max_joint_speeds_deg_s

    def from_joint_angles(self, angles: np.ndarray) -> np.ndarray:
        return np.degrees(angles)

    def to_joint_angles(self, positions: np.ndarray) -> np.ndarray:
        return np.radians(positions)


class CartesianAxes:
    """The tool's x, y and z in mm, in the rig's frame, and the gripper's angle in degrees."""

    def __init__(self, max_joint_speeds_deg_s: np.ndarray) -> None:
        self.names: tuple[str, ...] = ("x", "y", "z", "gripper")
        gripper_low, gripper_high = np.degrees(JOINT_RANGES_RAD[5])
        self.low = np.array([*TOOL_LOW_MM, gripper_low])
        self.high = np.array([*TOOL_HIGH_MM, gripper_high])
        self.max_speeds = np.array([*[MAX_TOOL_SPEED_MM_S] * 3, max_joint_speeds_deg_s[5]])

    def from_joint_angles(self, angles: np.ndarray) -> np.ndarray:
        return np.append(1000 * compute_tcp_position("left", angles), np.degrees(angles[5]))

    def to_joint_angles(self, positions: np.ndarray) -> np.ndarray:
        return solve_inverse_kinematics("left", positions[:3] / 1000, float(np.radians(positions[3])))


class KochEnv(gymnasium.Env[Observation, np.ndarray]):  # type: ignore[misc]
    """Actions are absolute positions on the axes of `agent_pos`. Success terminates, with a reward of 1.

    `lighting` names a range in `LIGHTING_RANGES`. `image_size` is the width and height in pixels.
    """

    def __init__(
        self,
        axes_type: type[JointAxes | CartesianAxes],
        task: str = "pick-place",
        lighting: str = "training",
        cameras: Sequence[str] = CAMERAS,
        image_size: tuple[int, int] = IMAGE_SIZE_PX,
    ) -> None:
        if task not in LEFT_ARM_TASKS:
            raise ValueError(f"task must be one of {', '.join(LEFT_ARM_TASKS)}, but is {task!r}")
        if lighting not in LIGHTING_RANGES:
            raise ValueError(f"lighting must be one of {', '.join(LIGHTING_RANGES)}, but is {lighting!r}")
        self.robot = LockstepKoch(task, image_size)
        self.lighting_range = lighting  # read at each reset
        self._cameras = tuple(cameras)
        self._renderer: SceneRenderer | None = None
        self._axes = axes_type(np.degrees(self.robot.spec.max_chunk_displacement[:6]) * RATE_HZ)
        axis_count = len(self._axes.names)
        self.metadata = {
            "render_modes": [],
            "render_fps": RATE_HZ,
            "gripper_axes": (axis_count - 1,),
            "axis_names": self._axes.names,
            "max_speeds": tuple(self._axes.max_speeds.tolist()),  # in each axis's unit per second
            "instruction": TASKS[task].instruction,
        }
        spaces = gymnasium.spaces
        image_space = spaces.Box(0, 255, (image_size[1], image_size[0], 3), np.uint8)
        self.action_space = spaces.Box(self._axes.low.astype(np.float32), self._axes.high.astype(np.float32))
        self.observation_space = spaces.Dict(
            pixels=spaces.Dict([(camera, image_space) for camera in cameras]),
            agent_pos=spaces.Box(-np.inf, np.inf, (axis_count,), np.float32),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """`seed` selects the same layout and lighting as the emulator's command `task NAME SEED`."""
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(10**9)) if seed is None else seed
        ready_pose = self._axes.to_joint_angles(self._axes.from_joint_angles(np.array(READY_POSE_RAD)))
        self.robot.reset(episode_seed, ready_pose)
        self._lighting = sample_lighting(self.lighting_range, episode_seed, self.robot.physics.model.ncam)
        return self._make_observation(), self._make_info()

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        positions = np.asarray(action, dtype=float)
        if positions.shape != self.action_space.shape or not np.isfinite(positions).all():
            raise ValueError(f"action must be finite with shape {self.action_space.shape}, but is {action}")
        command = self.robot.command.copy()
        command[:6] = self._axes.to_joint_angles(positions.clip(self._axes.low, self._axes.high))
        self.robot.step(command)
        succeeded = self.robot.physics.succeeded
        truncated = not succeeded and self.robot.tick_count >= TIME_LIMIT_S * RATE_HZ
        return self._make_observation(), float(succeeded), succeeded, truncated, self._make_info()

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None

    def _make_observation(self) -> Observation:
        qpos = self.robot.physics.data.qpos.copy()
        lighting = self._lighting
        noise_offsets = {camera: int(self.np_random.integers(NOISE_OFFSET_COUNT)) for camera in self._cameras}

        def render_image(camera: str) -> np.ndarray:
            self._renderer = self._renderer or SceneRenderer(self.robot.physics.model)
            self._renderer.set_state(qpos, lighting)
            return self._renderer.render_image(camera, noise_offsets[camera])

        return {
            "pixels": LazyImages(self._cameras, render_image),
            "agent_pos": self._axes.from_joint_angles(qpos[:6]).astype(np.float32),
        }

    def _make_info(self) -> dict[str, Any]:
        expert_action = self._axes.from_joint_angles(self.robot.compute_expert_command()[:6])
        return {
            "is_success": self.robot.physics.succeeded,
            "expert_action": expert_action.clip(self._axes.low, self._axes.high).astype(np.float32),
        }


def make_joint_env(**options: Any) -> KochEnv:
    """Return an environment whose axes are the six joint angles in degrees. `options` go to `KochEnv`."""
    return KochEnv(JointAxes, **options)


def make_cartesian_env(**options: Any) -> KochEnv:
    """Return an environment whose axes are the tool's x, y and z in mm and the gripper's angle in degrees."""
    return KochEnv(CartesianAxes, **options)
