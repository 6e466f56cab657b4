"""Measures actuation and camera latency from a small oscillation: joints lag commands, and images lag joints."""

from collections.abc import Callable

import cv2
import numpy as np

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.calibration_store import Latency
from etude_robot.cameras.stream import CameraSet
from etude_robot.control import safety_filter
from etude_robot.control.clocks import RealTimeClock
from etude_robot.drivers.koch.arms import KochArms

EXCITATION_DURATION_S = 6.0
EXCITATION_FREQUENCY_HZ = 0.7
EXCITATION_AMPLITUDE_DEG = 7.0
# The delays stay under a quarter of the period, beyond which a sinusoid fits itself again.
CANDIDATE_DELAYS_S = np.arange(-0.03, 0.3, 0.0005)
MAX_RESIDUAL_FRACTION = 0.2  # of the variance


def _fit_delay(subject: str, cause: Callable[[float], np.ndarray], effect: np.ndarray, degree: int) -> float:
    """Return the delay in seconds at which `effect` best fits a polynomial of `degree` in `cause(delay_s)`."""
    effect = effect - effect.mean(0)

    def compute_residual(delay_s: float) -> float:
        powers = np.vander(cause(delay_s) / EXCITATION_AMPLITUDE_DEG, degree + 1)
        return float(np.square(effect - powers @ np.linalg.lstsq(powers, effect)[0]).sum())

    residuals = [compute_residual(delay_s) for delay_s in CANDIDATE_DELAYS_S.tolist()]
    if min(residuals) >= MAX_RESIDUAL_FRACTION * np.square(effect).sum():
        raise EtudeError(
            f"{subject} did not follow the oscillation; keep the scene still and the arm free and in view."
        )
    return max(0.0, float(CANDIDATE_DELAYS_S[np.argmin(residuals)]))


def _fit_camera_delay(name: str, frames: dict[float, np.ndarray], joint_samples: np.ndarray) -> float:
    times = np.array(list(frames))
    pixels = np.array(list(frames.values()), float)
    components, singular_values, _ = np.linalg.svd(pixels - pixels.mean(0), full_matrices=False)
    return _fit_delay(
        f"Camera {name}",
        lambda delay_s: np.interp(times - delay_s, *joint_samples),
        components[:, :3] * singular_values[:3],
        5,
    )


def measure_latency(spec: RobotSpec, arms: KochArms, cameras: CameraSet) -> Latency:
    """Oscillate each base joint and return the latencies in seconds. `cameras` must report uncorrected timestamps."""
    initial_state = arms.read().state
    previous_action = initial_state
    # Nonzero for the base joints only.
    units_per_degree = np.tile([1, 0, 0, 0, 0, 0], len(initial_state) // 6) / arms.degrees_per_unit
    commands = []
    readings = []
    frames: dict[str, dict[float, np.ndarray]] = {camera.name: {} for camera in spec.cameras}
    clock = RealTimeClock(spec.rate_hz)
    for tick in range(round(EXCITATION_DURATION_S * spec.rate_hz)):
        elapsed_s = tick / spec.rate_hz
        reading = arms.read()
        if fault := reading.fault or cameras.fault:
            raise EtudeError(fault)
        angle_deg = (
            EXCITATION_AMPLITUDE_DEG
            * min(1, elapsed_s, EXCITATION_DURATION_S - elapsed_s)
            * np.sin(2 * np.pi * EXCITATION_FREQUENCY_HZ * elapsed_s)
        )
        filtered_action = safety_filter.filter_action(
            spec, tuple(initial_state + angle_deg * units_per_degree), previous_action
        )
        previous_action = previous_action if filtered_action is None else filtered_action
        arms.send(previous_action)
        commands.append((clock.now(), (previous_action - initial_state)[0] / units_per_degree[0]))
        readings.append((reading.time, (arms.get_state_at(reading.time) - initial_state)[0] / units_per_degree[0]))
        for name, frame in cameras.capture_frames(required=True).items():
            frames[name][frame.time] = cv2.resize(frame.image, (40, 30), interpolation=cv2.INTER_AREA).ravel()
        clock.advance_tick()

    command_samples = np.transpose(commands)
    joint_samples = np.transpose(readings)
    actuation_latency_s = _fit_delay(
        "The arm", lambda delay_s: np.interp(joint_samples[0] - delay_s, *command_samples), joint_samples[1], 1
    )
    return Latency(
        actuation_latency_s,
        {name: _fit_camera_delay(name, camera_frames, joint_samples) for name, camera_frames in frames.items()},
    )
