"""Runs one arm's bus on a thread: writes goals, reads positions, monitors health and reconnects."""

import contextlib
import itertools
import logging
import threading
import time
from collections import deque

import numpy as np

from etude_core.config.rigs.koch import LimitSettings
from etude_core.errors import EtudeError
from etude_robot.control.interpolation_buffer import InterpolationBuffer
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import SETUP_MAX_ATTEMPTS, BusTimeoutError, DynamixelBus
from etude_robot.drivers.koch import servo_setup
from etude_robot.drivers.koch.calibration import FULL_TURN_JOINTS, JOINT_NAMES, SERVO_IDS, Calibration
from etude_robot.drivers.koch.servo_setup import ArmDevice, map_to_servo_ids

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 1 / 60  # between reads, unless a new goal arrives sooner
HEALTH_CHECK_INTERVAL_S = 0.04
MAX_READ_ATTEMPTS = 3  # few enough to identify an unresponsive servo within 200 ms
RECONNECT_INTERVAL_S = 0.5  # a fault lasts at least this long, so no tick misses it
MAX_TRACKING_ERROR_COUNTS = 340  # 30 degrees, between a joint and its goal of one actuation latency ago
LEADER_GRIPPER_REST_VALUE = 50.0  # the normalized value to which a leader's gripper springs back


class BusWorker:
    """Owns the bus of one arm. A follower is always driven, and a leader only while it mirrors one."""

    def __init__(self, device: ArmDevice, limits: LimitSettings, actuation_latency_s: float) -> None:
        self.device = device
        self.calibration = Calibration.load(device.calibration_path)
        self.history = InterpolationBuffer()  # of normalized joint values
        self.fault: str | None = None
        self.initially_torque_off = False  # whether the arm had no torque at the first connection
        self.read_completed = threading.Event()  # set once a read follows the latest `set_target`
        self._limits = limits
        self._actuation_latency_s = actuation_latency_s
        self._is_follower = device.role == "follower"
        self._is_driven = self._is_follower
        self._drive_requested = self._is_driven
        self._pending_targets: deque[np.ndarray | None] = deque(maxlen=1)
        self._goal_positions = np.zeros(6, int)
        self._revolution_offsets = np.zeros(6, int)
        self._goal_history = InterpolationBuffer()  # of goal positions, in encoder counts
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._health_checks = itertools.cycle(
            [self._check_torque, self._check_watchdog, self._check_torque, self._check_temperature]
        )
        self._thread = threading.Thread(target=self._run, name=device.name, daemon=True)

    def start(self) -> None:
        """Connect and start the thread.

        Raises `EtudeError` if the arm is unusable. A later failure sets `fault` until the worker reconnects.
        """
        self._connect()
        self._thread.start()

    def set_target(self, values: np.ndarray | None) -> None:
        """Drive to the normalized joint `values` [6]. None only requests a read."""
        self._drive_requested |= values is not None
        self.read_completed.clear()
        self._pending_targets.append(values)
        self._wake_event.set()

    def release_leader(self) -> None:
        """Disable the torque of a leader's joints, except its gripper, so that the operator can move it."""
        self._drive_requested = False

    def close(self, disable_torque: bool) -> None:
        """Stop the thread and close the bus. With `disable_torque`, an arm without a fault loses its torque."""
        self._stop_event.set()
        self._wake_event.set()
        if self._thread.is_alive():
            self._thread.join()
            with contextlib.suppress(OSError, BusTimeoutError), contextlib.closing(self._bus):
                if disable_torque and not self.fault:
                    self._bus.write(reg.TORQUE_ENABLE, dict.fromkeys(SERVO_IDS, 0))
                    self._bus.write(reg.BUS_WATCHDOG, dict.fromkeys(SERVO_IDS, 0))

    def _connect(self) -> None:
        device = self.device
        self._bus: DynamixelBus = device.open_bus()
        try:
            servo_setup.identify_servos(self._bus, device)
            servo_setup.check_calibration(self._bus, device, self.calibration)
            servo_setup.reboot_faulted_servos(self._bus, device, self._limits)
            servo_setup.set_operating_modes(self._bus, device)
            servo_setup.configure_servos(self._bus, device, self._limits)
            reported_positions, self._revolution_offsets = servo_setup.read_positions_and_offsets(
                self._bus, device, self.calibration
            )
            if self.history:
                # A full-turn joint stays on the revolution of its last reading, even beyond its range.
                last_positions = self.calibration.denormalize_values(self.history.latest_sample[1])
                revolutions = np.rint((last_positions - reported_positions) / reg.COUNTS_PER_REVOLUTION).astype(int)
                continuous_offsets = reg.COUNTS_PER_REVOLUTION * revolutions
                self._revolution_offsets = np.where(
                    np.isin(JOINT_NAMES, FULL_TURN_JOINTS), continuous_offsets, self._revolution_offsets
                )
            else:
                self.initially_torque_off = not any(self._bus.read(SERVO_IDS, reg.TORQUE_ENABLE)[0])
            self._apply_torque_mode()
            if self._is_follower:
                self._bus.write(reg.BUS_WATCHDOG, dict.fromkeys(SERVO_IDS, servo_setup.WATCHDOG_REGISTER_VALUE))
            self._pending_targets.clear()  # a target from before a disconnect is never executed
            self._read_positions(max_attempts=SETUP_MAX_ATTEMPTS)
        except (EtudeError, OSError, BusTimeoutError) as error:
            self._bus.close()
            if isinstance(error, EtudeError):
                raise
            raise EtudeError(f"{device.name} stopped answering while it was set up; check its cables.") from error

    def _apply_torque_mode(self) -> None:
        self._is_driven = self._drive_requested
        self._goal_positions = (
            servo_setup.set_torque(self._bus, [int(self._is_driven)] * 5 + [1]) + self._revolution_offsets
        )
        if not self._is_driven:
            self._goal_positions[-1] = self.calibration.denormalize_values(np.full(6, LEADER_GRIPPER_REST_VALUE))[-1]
            self._bus.write(reg.GOAL_POSITION, map_to_servo_ids(self._goal_positions - self._revolution_offsets))
        self._goal_history = InterpolationBuffer()

    def _run(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._poll_bus()
            except EtudeError as error:
                self.fault = f"{self.device.name}: {error}."
            except OSError:
                self.fault = f"{self.device.name}: its USB cable is unplugged."
            except Exception as error:  # if the thread died, the arm would be unmonitored
                logger.exception("%s failed", self.device.name)
                self.fault = f"{self.device.name}: its bus failed ({type(error).__name__})."
            while self.fault and not self._stop_event.wait(RECONNECT_INTERVAL_S):
                self._bus.close()
                try:
                    self._connect()
                    self.fault = None
                except EtudeError as error:
                    self.fault = str(error)

    def _poll_bus(self) -> None:
        next_check_time = 0.0
        while not self._stop_event.is_set():
            self._wake_event.wait(POLL_INTERVAL_S)
            self._wake_event.clear()
            if self._is_driven != self._drive_requested:
                self._apply_torque_mode()
            has_target = bool(self._pending_targets)
            if has_target and (values := self._pending_targets.pop()) is not None and self._is_driven:
                self._goal_positions = self.calibration.denormalize_values(values)
            if self._is_driven:
                # Resent in every cycle, since a lost sync write is not reported.
                self._bus.send(reg.GOAL_POSITION, map_to_servo_ids(self._goal_positions - self._revolution_offsets))
                self._goal_history.add_sample(time.monotonic(), self._goal_positions)
            positions = self._read_or_diagnose()
            if has_target:
                self.read_completed.set()
            with contextlib.suppress(BusTimeoutError):  # the next position read detects a persistent failure
                if self._bus.has_hardware_alert:
                    self._check_torque()
                if time.monotonic() > next_check_time:
                    next_check_time = time.monotonic() + HEALTH_CHECK_INTERVAL_S
                    next(self._health_checks)()
                    self._check_tracking_error(positions)

    def _read_positions(self, max_attempts: int) -> np.ndarray:
        positions = (
            self._bus.read(SERVO_IDS, reg.PRESENT_POSITION, max_attempts=max_attempts)[0] + self._revolution_offsets
        )
        self.history.add_sample(self._bus.last_read_time, self.calibration.normalize_positions(positions))
        return positions

    def _read_or_diagnose(self) -> np.ndarray:
        with contextlib.suppress(BusTimeoutError):
            return self._read_positions(MAX_READ_ATTEMPTS)
        unresponsive_id = next((servo_id for servo_id in SERVO_IDS if not self._bus.ping(servo_id)), None)
        is_chain_broken = unresponsive_id not in (None, SERVO_IDS[-1]) and not self._bus.ping(SERVO_IDS[-1])
        with contextlib.suppress(BusTimeoutError):
            return self._read_positions(1)
        if unresponsive_id is None:
            raise EtudeError("too many packets are lost; check its cables")
        joint = JOINT_NAMES[unresponsive_id - 1]
        subject = f"{joint} and the joints after it do" if is_chain_broken else f"{joint} does"
        raise EtudeError(f"{subject} not answer and may have lost torque; check the power and cables")

    # Each check reads a different number of bytes, so a late reply to one is never taken for another's.

    def _check_torque(self) -> None:
        torque_enabled, errors = self._bus.read(SERVO_IDS, reg.TORQUE_ENABLE, reg.HARDWARE_ERROR_STATUS, max_attempts=1)
        if faults := servo_setup.describe_servo_faults(errors, torque_enabled, self._is_driven):
            raise EtudeError("; ".join(faults))

    def _check_watchdog(self) -> None:
        if -1 in self._bus.read(SERVO_IDS, reg.BUS_WATCHDOG, max_attempts=1)[0]:
            raise EtudeError("the bus watchdog stopped it, after half a second without a packet")

    def _check_temperature(self) -> None:
        _, temperatures = self._bus.read(SERVO_IDS, reg.PRESENT_INPUT_VOLTAGE, reg.PRESENT_TEMPERATURE, max_attempts=1)
        if overheated := servo_setup.describe_overheated_servos(temperatures, self._limits.temperature_c):
            raise EtudeError("; ".join(overheated))

    def _check_tracking_error(self, positions: np.ndarray) -> None:
        """Fault if a follower's joint is blocked. The gripper is exempt, since a grasped object blocks it."""
        if self._is_follower:
            tracking_errors = np.abs(
                positions - self._goal_history.interpolate_at(time.monotonic() - self._actuation_latency_s)
            )[:-1]
            if tracking_errors.max() > MAX_TRACKING_ERROR_COUNTS:
                self._check_torque()  # a joint without torque also lags, and that error is more specific
                self._bus.send(
                    reg.GOAL_POSITION, map_to_servo_ids(positions - self._revolution_offsets)
                )  # stop pushing
                raise EtudeError(f"{JOINT_NAMES[tracking_errors.argmax()]} is blocked")
