"""The Koch driver on the emulator: its speed beside LeRobot's, its timing, its stops and its calibrations."""

import contextlib
import json
import subprocess
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude_core.config.rig_config import load_rig_config
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.koch.arms import KochArms
from etude_robot.drivers.koch.calibration import Calibration
from etude_robot.drivers.koch.servo_setup import list_devices, read_positions_and_offsets
from tests.support.cli_driver import CliDriver, EmulatorProcess, start_emulator
from tests.support.koch_calibration_checks import measure_camera_pose_errors, measure_latency_errors
from tests.support.koch_faults import KOCH_FAULTS

CYCLE_COUNT = 300


def send_and_wait(arms: KochArms, action: np.ndarray) -> None:
    """Send `action` [joints] to the followers, and block until every arm has been read again."""
    arms.send(action)
    for leader in arms.leaders:
        leader.set_target(None)
    for worker in arms.workers:
        if not worker.read_completed.wait(1):
            raise EtudeError(worker.fault or f"{worker.device.name} did not reply within 1 s.")


def measure_bus(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Time a cycle that writes two followers and reads all four arms, at 30 Hz."""
    script = Path(__file__).parent / "baselines" / "lerobot_koch.py"
    output = subprocess.check_output([options.lerobot_python, script, rig.ports["calibration"], str(CYCLE_COUNT)])
    lerobot_result = json.loads(output.splitlines()[-1])
    rig_config = load_rig_config(workspace.rig_config_path)
    joint_values = []
    for device in list_devices(workspace, rig_config):
        with contextlib.closing(device.open_bus()) as bus:
            calibration = Calibration.load(device.calibration_path)
            reported, shift = read_positions_and_offsets(bus, device, calibration)
            joint_values.append(calibration.normalize_positions(reported + shift))
    yield "lerobot_miss_of_its_target", lerobot_result["miss"]
    yield "lerobot_joint_value_difference", np.abs(np.array(joint_values) - lerobot_result["values"]).max()

    cycle_times_s = []
    with contextlib.closing(KochArms(workspace, rig_config)) as arms:
        arms.connect()
        target = arms.read().state
        for _ in range(CYCLE_COUNT):
            time.sleep(1 / 30)
            start_time = time.perf_counter()
            send_and_wait(arms, target)
            cycle_times_s.append(time.perf_counter() - start_time)
    yield "four_arm_cycle_ms", 1000 * float(np.median(cycle_times_s)), 1000 * float(np.median(lerobot_result["times"]))


def measure_teleoperation(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Record one long bimanual episode, with 1% of packets lost in each direction."""
    text = workspace.rig_config_path.read_text()
    workspace.rig_config_path.write_text(text.replace("time_limit_s = 20", "time_limit_s = 3600"))
    rig("loss 0.01")
    launch_time = time.monotonic()
    with CliDriver(workspace.root, "record", "--instruction", "press both buttons") as operator:
        yield "record_ready_s", operator.wait_for_event("prompt", "follow you")["heard"] - launch_time
        operator.teach_home_pose(rig)
        operator.confirm_prompt("home")
        start_time = operator.confirm_prompt("start")
        while time.monotonic() < start_time + 60 * options.minutes:
            rig("task press-both")
            rig("demonstrate")
            rig("ready")
            time.sleep(3.6)
        label_time = operator.press_key("s")
        yield "label_to_reset_s", operator.wait_for_event("prompt", "Going home")["heard"] - label_time
        yield "stops", sum(line["event"] == "stop" for line in operator.events)
    episode = workspace.episodes.load(workspace.episodes.list_summaries()[-1].episode)
    lateness_s = np.array([tick.lateness_s for tick in episode.ticks])
    yield "minutes", episode.summary.duration_s / 60
    yield "ticks_within_3_ms", float(np.mean(lateness_s <= 0.003))
    yield "late_p99_ms", 1000 * float(np.quantile(lateness_s, 0.99))
    yield "rows", len(episode.ticks)
    for camera in episode.header.spec.cameras:
        yield f"frames_{camera.name}", sum(1 for _ in episode.iter_images(camera.name))


def measure_stops(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Time from injecting each fault to the console's message, and report the worst of five."""
    with CliDriver(workspace.root, "teleop") as operator:
        for name, (fault, repair) in KOCH_FAULTS.items():
            delays_s = []
            for _ in range(5):
                operator.wait_for_event("prompt", "follow you")
                time.sleep(2)
                operator.press_key("\n")
                time.sleep(1)
                injection_time = time.monotonic()
                rig(fault)
                delays_s.append(operator.wait_for_event("stop")["heard"] - injection_time)
                rig(repair)
            yield f"hold_after_{name}_ms", 1000 * max(delays_s)


def measure_camera_pose(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Compare the calibrated pose of the top camera with the emulator's."""
    yield from measure_camera_pose_errors(workspace, rig).items()


def measure_latency(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Compare the calibrated latencies with those injected into the emulator."""
    yield from measure_latency_errors(workspace, rig).items()


def main() -> None:
    parts = {
        "bus": measure_bus,
        "stops": measure_stops,
        "camera_pose": measure_camera_pose,
        "latency": measure_latency,
        "teleoperation": measure_teleoperation,
    }
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--lerobot-python", default="python", help="a Python with lerobot[dynamixel] 0.7")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), help="of the cameras")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory, start_emulator(Path(directory), options.size) as rig:
            for measurement in parts[name](Workspace(Path(directory)), rig, options):
                print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
