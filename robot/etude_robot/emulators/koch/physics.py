"""The dynamics of the two followers and the objects, and the active task's success label."""

import mujoco
import numpy as np

from etude_robot.emulators.koch.initial_state import REST_POSE_RAD
from etude_robot.emulators.koch.objects import reset_objects
from etude_robot.emulators.koch.scene import TIMESTEP_S, build_model
from etude_robot.emulators.koch.tasks import TASKS

SERVO_STIFFNESS_NM_RAD = 12.0
SUBSTEP_COUNT = 2
PHYSICS_PERIOD_S = SUBSTEP_COUNT * TIMESTEP_S


class KochPhysics:
    def __init__(self, width: int, height: int) -> None:
        self.model = build_model(width, height)
        self.data = mujoco.MjData(self.model)
        self.data.qpos[:12] = REST_POSE_RAD * 2
        self.task = "press-red"
        self.reset_scene(0)

    def reset_scene(self, seed: int) -> None:
        """Place the objects for layout `seed` and clear the success label. The arms stay where they are."""
        reset_objects(self.data, seed)
        mujoco.mj_forward(self.model, self.data)
        self.succeeded = False  # stays true until the next reset
        self.success_duration_s = 0.0  # for which the success condition has been true without interruption

    def step_physics(self, setpoints: np.ndarray, torque_enabled: np.ndarray | bool = True) -> None:
        """Advance by `PHYSICS_PERIOD_S`, with proportional control toward `setpoints` [12] in rad."""
        stiffness = SERVO_STIFFNESS_NM_RAD * torque_enabled
        for _ in range(SUBSTEP_COUNT):
            self.data.ctrl[:] = stiffness * (setpoints - self.data.qpos[:12])
            mujoco.mj_step(self.model, self.data)
        task = TASKS[self.task]
        self.success_duration_s = self.success_duration_s + PHYSICS_PERIOD_S if task.check_success(self.data) else 0.0
        self.succeeded = self.succeeded or self.success_duration_s > task.hold_time_s
