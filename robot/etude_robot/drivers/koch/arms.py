"""One or two Koch followers as an `Arm`, and their leaders as a `Teleoperator`."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import ArmMount, KochClearance, PositionActionSpace, Vector
from etude_core.storage.calibration_store import CalibrationStore, JointGeometry, JointPose, Latency
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.koch import kinematics
from etude_robot.drivers.koch.bus_worker import BusWorker
from etude_robot.drivers.koch.calibration import (
    JOINT_NAMES,
    NORMALIZED_HIGH,
    NORMALIZED_LOW,
    RADIANS_PER_COUNT,
    Calibration,
)
from etude_robot.drivers.koch.servo_setup import get_max_speeds, list_devices
from etude_robot.interfaces import ArmReading

PARK_TOLERANCE_DEG = 12.0  # the safety filter keeps an arm slightly above the table that it rested on
INTERRUPTED_PARK_TOLERANCE_DEG = 2.0
MAX_TABLE_PENETRATION_M = 0.04  # beyond it, an arm's geometry must be wrong


def load_geometry(calibration_store: CalibrationStore, name: str, calibration: Calibration) -> JointGeometry | None:
    """Return the measured geometry of the arm `name`, or None if it is missing or from another `calibration`."""
    geometry = calibration_store.read(f"{name}.geometry", JointGeometry)
    return geometry if geometry and geometry.homing_offsets == calibration.homing_offsets else None


class KochArms:
    """The arms of a Koch rig.

    States and actions are normalized joint values [6 * arms]. The constructor reads the calibration files, and opens no
    port.
    """

    def __init__(self, workspace: Workspace, rig_config: RigConfig) -> None:
        self._calibration_store = workspace.calibration_store
        latency = self._calibration_store.read("latency", Latency) or Latency()
        self.workers = [
            BusWorker(device, rig_config.limits, latency.actuation) for device in list_devices(workspace, rig_config)
        ]
        self._followers = self.workers[: len(rig_config.arms)]
        self.leaders = self.workers[len(rig_config.arms) :]
        self._drive_leaders = rig_config.drive_leaders
        self._restore_torque_off = False

        names = tuple(f"{side}_{joint}" for side in rig_config.arms for joint in JOINT_NAMES)
        self.degrees_per_unit = np.degrees(
            np.concatenate([worker.calibration.counts_per_unit * RADIANS_PER_COUNT for worker in self._followers])
        )
        arm_count = len(rig_config.arms)
        max_step = np.tile(get_max_speeds(rig_config.limits), arm_count) / rig_config.rate_hz / self.degrees_per_unit
        low = tuple(NORMALIZED_LOW.tolist() * arm_count)
        high = tuple(NORMALIZED_HIGH.tolist() * arm_count)
        self.action_space = PositionActionSpace(
            names=names, low=low, high=high, max_step=tuple(max_step.tolist()), gripper_axes=(5, 11)[:arm_count]
        )
        mounts = tuple(
            self._make_mount(worker, arm.base)
            for worker, arm in zip(self._followers, rig_config.arms.values(), strict=True)
        )
        self.clearance = KochClearance(
            mounts, rig_config.limits.table_clearance_mm / 1000, rig_config.limits.arm_gap_mm / 1000
        )
        self.park_pose: Vector | None = None

    def _make_mount(self, worker: BusWorker, base: tuple[float, float, float]) -> ArmMount:
        geometry = load_geometry(self._calibration_store, worker.device.name, worker.calibration)
        scale, offset = worker.calibration.compute_angle_transform(
            geometry or worker.calibration.compute_nominal_geometry()
        )
        base_pose = base[0] / 1000, base[1] / 1000, math.radians(base[2])
        return ArmMount(base_pose, tuple(scale.tolist()), tuple(offset.tolist()))

    def connect(self) -> None:
        """Open the buses, enable the followers' torque at their present positions, and update the park pose."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._restore_torque_off = True  # on failure, arms that had no torque lose it again
            with ThreadPoolExecutor() as executor:
                list(executor.map(BusWorker.start, self.workers))
            state = self.read().state
            margins_m = kinematics.compute_clearance_margins(self.clearance, state)
            for worker, margin_m in zip(self._followers, margins_m, strict=False):
                if margin_m < -MAX_TABLE_PENETRATION_M:
                    raise EtudeError(
                        f"{worker.device.name} would be {-margin_m * 1000:.0f} mm under the table by its calibration; "
                        "run `etude calibrate geometry`."
                    )
            self._restore_torque_off = False
            on_failure.pop_all()
        # A pose in which the arms were found without torque is a safe park pose.
        if all(worker.initially_torque_off for worker in self._followers):
            self._calibration_store.write(
                "park", JointPose(dict(zip(self.action_space.names, state.tolist(), strict=True)))
            )
        self.park_pose = self._calibration_store.read_pose("park", self.action_space.names)

    def read(self) -> ArmReading:
        """Return the followers' latest joint values, with the time of the oldest reading and the faults of all arms."""
        times, values = zip(*(worker.history.latest_sample for worker in self._followers), strict=True)
        faults = " ".join(filter(None, (worker.fault for worker in self.workers)))
        return ArmReading(np.concatenate(values), min(times), faults or None)

    def get_state_at(self, time: float) -> np.ndarray:
        """Return the followers' joint values at the monotonic `time` in seconds."""
        return np.concatenate([worker.history.interpolate_at(time) for worker in self._followers])

    def send(self, action: np.ndarray) -> None:
        """Set the followers' targets to `action`, without blocking."""
        for worker, values in zip(self._followers, action.reshape(-1, 6), strict=True):
            worker.set_target(values)

    def disable_torque(self, interrupted: bool = False) -> bool:
        """Disable all torque and close the buses if the arms are at the park pose. Return whether they were."""
        park_error_deg = (
            np.abs(self.read().state - self.park_pose) * self.degrees_per_unit if self.park_pose else np.inf
        )
        if not np.all(park_error_deg < (INTERRUPTED_PARK_TOLERANCE_DEG if interrupted else PARK_TOLERANCE_DEG)):
            return False
        for worker in self.workers:
            worker.close(disable_torque=True)
        return True

    def close(self) -> None:
        """Close the buses. The followers keep their torque, since they would fall without it."""
        for worker in self.workers:
            worker.close(
                disable_torque=worker in self.leaders or (self._restore_torque_off and worker.initially_torque_off)
            )

    def get_action(self) -> np.ndarray:
        """Return the leaders' latest joint values."""
        return np.concatenate([worker.history.latest_sample[1] for worker in self.leaders])

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Drive the leaders to `action` if `drive_leaders` is set. None releases them."""
        for index, worker in enumerate(self.leaders):
            if action is None:
                worker.release_leader()
            elif self._drive_leaders:
                worker.set_target(action[6 * index : 6 * index + 6])
