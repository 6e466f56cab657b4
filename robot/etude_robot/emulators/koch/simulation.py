"""Four emulated Koch arms: followers whose servos drive the physics, and leaders that a script can move."""

from collections import deque

import numpy as np

from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
from etude_robot.emulators.koch.demonstrator import ArmDemonstrator
from etude_robot.emulators.koch.initial_state import ARM_NAMES, make_servos
from etude_robot.emulators.koch.physics import PHYSICS_PERIOD_S, KochPhysics
from etude_robot.emulators.koch.tasks import TASKS

DEMONSTRATION_TIMEOUT_S = 20.0
FOLLOW_THROUGH_S = 0.3  # for which a demonstration continues once the success condition is true
DEMONSTRATOR_PERIOD_STEPS = 4  # physics steps for each command of a demonstrator


class KochSimulation(KochPhysics):
    def __init__(self, width: int, height: int) -> None:
        super().__init__(width, height)
        self.servos = {arm: make_servos(arm) for arm in ARM_NAMES}
        self.actuation_latency_s = 0.0
        self._follower_servos = [servo for arm in ARM_NAMES[:2] for servo in self.servos[arm]]
        self._setpoint_history: deque[np.ndarray] = deque(maxlen=200)
        # By arm: the joint angles [6] in rad that the operator imposes at each of the next steps.
        self._manual_paths: dict[str, deque[np.ndarray]] = {arm: deque() for arm in ARM_NAMES}
        self._demonstrators: dict[str, ArmDemonstrator] = {}  # by leader
        self._demonstration_deadline_s = 0.0  # in simulation time

    @property
    def is_demonstrating(self) -> bool:
        return bool(self._demonstrators) or any(self._manual_paths.values())

    def _get_joint_angles(self, arm: str) -> np.ndarray:
        return np.array([servo.angle for servo in self.servos[arm]])

    def queue_manual_motion(self, arm: str, angles: np.ndarray, duration_s: float) -> None:
        """Move `arm` to `angles` [6] in rad after its queued motions. A follower's joint with torque does not move."""
        self._demonstrators.pop(arm, None)
        path = self._manual_paths[arm]
        start = path[-1] if path else self._get_joint_angles(arm)
        end = np.clip(angles, *np.transpose(JOINT_RANGES_RAD))
        path.extend(np.linspace(start, end, round(duration_s / PHYSICS_PERIOD_S) + 2))

    def start_demonstration(self) -> None:
        """Run the task's scripted policies on the leaders, from the current state, until success or the timeout."""
        policies = TASKS[self.task].policies
        self._demonstrators = {f"{side}_leader": ArmDemonstrator(side, policy) for side, policy in policies.items()}
        self._demonstration_deadline_s = self.data.time + DEMONSTRATION_TIMEOUT_S

    def cancel_manual_motion(self) -> None:
        self._demonstrators.clear()
        for path in self._manual_paths.values():
            path.clear()

    def _advance_demonstration(self) -> None:
        is_complete = self.success_duration_s > TASKS[self.task].hold_time_s + FOLLOW_THROUGH_S
        if is_complete or self.data.time > self._demonstration_deadline_s:
            self._demonstrators.clear()
        for arm, demonstrator in self._demonstrators.items():
            if not self._manual_paths[arm]:
                angles = self._get_joint_angles(arm)
                command = demonstrator.compute_command(self.data, angles, DEMONSTRATOR_PERIOD_STEPS * PHYSICS_PERIOD_S)
                self._manual_paths[arm].extend(np.linspace(angles, command, DEMONSTRATOR_PERIOD_STEPS + 1)[1:])

    def step(self, now: float) -> None:
        """Advance the servos and the physics by `PHYSICS_PERIOD_S`. `now` is the monotonic time in s."""
        data = self.data
        self._advance_demonstration()
        for arm_index, arm in enumerate(ARM_NAMES):
            manual_angles = self._manual_paths[arm].popleft().tolist() if self._manual_paths[arm] else None
            for joint_index, servo in enumerate(self.servos[arm]):
                servo.advance_setpoint(now, PHYSICS_PERIOD_S)
                if arm.endswith("leader"):  # a leader has no dynamics
                    servo.angle = servo.setpoint = manual_angles[joint_index] if manual_angles else servo.setpoint
                elif manual_angles and not servo.torque_enabled:
                    data.qpos[6 * arm_index + joint_index] = manual_angles[joint_index]
                    data.qvel[6 * arm_index + joint_index] = 0

        history = self._setpoint_history
        history.append(np.array([servo.setpoint for servo in self._follower_servos]))
        delay_steps = round(self.actuation_latency_s / PHYSICS_PERIOD_S)
        torque_enabled = [servo.torque_enabled and not servo.is_powered_off for servo in self._follower_servos]
        self.step_physics(history[max(0, len(history) - 1 - delay_steps)], np.array(torque_enabled))
        for servo, angle, velocity in zip(self._follower_servos, data.qpos.tolist(), data.qvel.tolist(), strict=False):
            servo.angle = angle
            servo.velocity = velocity
            servo.measured_at = now
