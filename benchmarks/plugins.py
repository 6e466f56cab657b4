"""An SO-101 and its leader, through LeRobot's own driver, on emulated servos."""

import json
import tempfile
import time
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import numpy as np

from benchmarks.common.feetech_emulator import FeetechEmulator
from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude_robot.drivers.koch.calibration import JOINT_NAMES
from examples.plugins import toy_plugins
from tests.support.cli_driver import CliDriver, wait_until

DEGREES_PER_POSITION = 360 / 4095


def _write_rig_config(directory: Path, python: str, follower: FeetechEmulator, leader: FeetechEmulator) -> None:
    calibration = {"drive_mode": 0, "homing_offset": 0, "range_min": 0, "range_max": 4095}
    text = (files("etude") / "templates" / "so101.toml").read_text().replace('python = ""', f'python = "{python}"')
    for name, servos in (("my_follower", follower), ("my_leader", leader)):
        (directory / f"{name}.json").write_text(
            json.dumps({joint: {"id": i, **calibration} for i, joint in enumerate(JOINT_NAMES, 1)})
        )
        text = text.replace('"/dev/serial/by-id/unknown"', f'"{servos.port}", calibration_dir = "."', 1)
    camera = f'[cameras.front]\nkind = "plugin"\nsource = "{toy_plugins.__file__}:Camera"\nwidth = 64\nheight = 48\n'
    (directory / "rig.toml").write_text(text.partition("[cameras.front]")[0] + camera)


def measure_teleoperation(directory: Path, options: Namespace) -> Measurements:
    """Run `etude teleop` twice, and measure the follower's goal steps, goal rate and torque interruptions."""
    follower = FeetechEmulator(2047)
    leader = FeetechEmulator(2047 + round(60 / DEGREES_PER_POSITION))
    _write_rig_config(directory, options.lerobot_python, follower, leader)
    with CliDriver(directory, "teleop") as operator:
        operator.wait_for_event("prompt", "follow you")
        yield "moved_at_torque_on_deg", float(np.abs(follower.positions - 2047).max() * DEGREES_PER_POSITION)
        operator.press_key("\n")
        wait_until(lambda: np.abs(follower.positions - leader.positions).max() < 2)
        goals = np.array([goal[:-1] for _, goal in follower.goals])
        yield (
            "largest_step_towards_a_leader_60_deg_off_deg",
            float(np.abs(np.diff(goals, axis=0)).max() * DEGREES_PER_POSITION),
        )
        follower.goals.clear()
        time.sleep(5)
        yield "goals_per_s", len(follower.goals) / 5
        operator.press_key("q")
        operator.wait_for_event("result")
    with CliDriver(directory, "teleop") as operator:
        operator.wait_for_event("prompt", "follow you")
    yield "times_limp_over_a_quit_and_a_restart", follower.torque_off_count


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--lerobot-python", default="python", help="a Python with lerobot[feetech] 0.7")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for measurement in measure_teleoperation(Path(directory), options):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
