"""The Koch driver and its commands against the emulator, in real time."""

import json
import os
import signal
import time

import numpy as np
import psutil
import pytest

from etude_core.storage.calibration_store import JointGeometry
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.koch.calibration import Calibration
from etude_robot.drivers.koch.kinematics import JOINT_RANGES_RAD
from etude_robot.emulators.koch.initial_state import REST_POSE_RAD, make_calibration
from tests.support.cli_driver import CliDriver, run_etude, start_emulator, wait_until
from tests.support.koch_calibration_checks import measure_camera_pose_errors, measure_latency_errors
from tests.support.koch_faults import KOCH_FAULTS


@pytest.fixture
def emulator(tmp_path):
    with start_emulator(tmp_path) as emulator:
        yield emulator


def get_angles(emulator, arm="left_follower", field="angles"):
    return np.array(emulator("status")[arm][field])


def check_follower_tracks_leader(emulator, degrees):
    """Rotate the right leader's base by `degrees`, and return whether its follower's goal changed."""
    pose = get_angles(emulator, "right_leader") + np.array([degrees, 0, 0, 0, 0, 0])
    previous_goal = get_angles(emulator, "right_follower", "goals")[0]
    emulator.run_motion_command(f"move right_leader 0.3 {' '.join(map(str, pose))}")
    time.sleep(0.3)
    return abs(get_angles(emulator, "right_follower", "goals")[0] - previous_goal) > 1


def test_torque_is_enabled_without_motion_and_disabled_after_parking(emulator, tmp_path):
    emulator.run_motion_command(
        "move left_follower 0.2 30 34 61 -47 0 2"
    )  # after power-up, so the servo's goal is stale
    emulator("loss 0.01")
    initial_angles = get_angles(emulator)
    with CliDriver(tmp_path, "teleop") as operator:
        operator.wait_for_event("prompt", "follow you")
        status = emulator("status")["left_follower"]
        assert (status["torque"], status["watchdog"]) == ([True] * 6, [25] * 6)
        assert status["goals"] == pytest.approx(initial_angles, abs=1.5)
        operator.teach_home_pose(emulator)
        assert abs(get_angles(emulator) - initial_angles).max() > 25
        operator.press_key("q")
        wait_until(lambda: not any(emulator("status")["left_follower"]["torque"]))
        assert get_angles(emulator) == pytest.approx(initial_angles, abs=8)
        assert "parked" in operator.wait_for_event("result")["arm"]


def test_each_fault_is_reported_and_holds_until_enter(emulator, tmp_path):
    messages = {
        "dead_servo": "left_follower: elbow_flex does not answer and may have lost torque",
        "overload": "right_follower: wrist_flex reports overload and lost torque",
        "pulled_cable": "right_follower: its USB cable is unplugged",
        "frozen_camera": "Camera side is frozen",
        "heat": "left_leader: gripper is at 80 °C",
    }
    faults = KOCH_FAULTS | {"heat": ("heat left_leader gripper 80", "heat left_leader gripper 40")}
    with CliDriver(tmp_path, "teleop") as operator:
        operator.confirm_prompt("follow you")
        for name, (fault, repair) in faults.items():
            assert check_follower_tracks_leader(emulator, 6)
            emulator(fault)
            assert messages[name] in operator.wait_for_event("stop")["text"]
            emulator(repair)
            time.sleep(2)
            assert all(emulator("status")["left_follower"]["torque"] + emulator("status")["right_follower"]["torque"])
            assert not check_follower_tracks_leader(emulator, -12)
            operator.press_key("\n")
        assert check_follower_tracks_leader(emulator, 6)


def test_bus_watchdog_stops_the_arm_when_the_robot_process_is_killed(emulator, tmp_path):
    with CliDriver(tmp_path, "teleop") as operator:
        operator.wait_for_event("prompt", "follow you")
        operator.teach_home_pose(emulator)
        psutil.Process(operator.process.pid).children()[0].kill()
        operator.wait_for_event("prompt", "revive the robot")
        wait_until(lambda: emulator("status")["left_follower"]["watchdog"] == [-1] * 6)
        held_angles = get_angles(emulator)
        operator.press_key("\n")
        operator.wait_for_event("prompt", "follow you")
        assert get_angles(emulator) == pytest.approx(held_angles, abs=2)
        operator.press_key("q")
        operator.confirm_prompt("park")
        operator.wait_for_event("result")
    assert get_angles(emulator) == pytest.approx(np.degrees(REST_POSE_RAD), abs=8)


@pytest.mark.parametrize("failure", ["stall", "hang-up"])
def test_arm_holds_when_the_terminal_is_lost(emulator, tmp_path, failure):
    with CliDriver(tmp_path, "teleop") as operator:
        operator.confirm_prompt("follow you")
        assert check_follower_tracks_leader(emulator, 10)
        if failure == "stall":
            operator.process.send_signal(signal.SIGSTOP)
        else:
            os.close(operator.keyboard_fd)
        time.sleep(1.2)
        assert not check_follower_tracks_leader(emulator, 10)
        if failure == "stall":
            operator.press_key("\n")  # while the console is suspended
        operator.process.send_signal(signal.SIGCONT)
        assert not check_follower_tracks_leader(emulator, 10)
        assert all(emulator("status")["right_follower"]["torque"])


def test_full_turn_joint_keeps_its_revolution_across_a_reconnect(emulator, tmp_path):
    path = tmp_path / "calibration/right_leader.json"
    joints = json.loads(path.read_text())
    joints["wrist_roll"]["homing_offset"] += 1900  # so that its range ends 13 degrees from here
    path.write_text(json.dumps(joints))
    run_etude(tmp_path, "calibrate", "restore", "right_leader")
    with CliDriver(tmp_path, "teleop") as operator:
        operator.wait_for_event("prompt", "follow you")
        emulator.run_motion_command("move right_leader 0.3 0 11 6 -74 25 2")
        emulator("unplug right_leader")
        operator.wait_for_event("stop", "unplugged")
        emulator("plug right_leader")
        time.sleep(1.5)
        operator.press_key("\n")
        wait_until(lambda: abs(get_angles(emulator, "right_follower")[4]) > 10)
        assert get_angles(emulator, "right_follower")[4] > 0


def test_single_arm_rig_teleoperates(emulator, tmp_path):
    text = (tmp_path / "rig.toml").read_text()
    (tmp_path / "rig.toml").write_text(text[: text.index("[arms.left]")] + text[text.index("[arms.right]") :])
    with CliDriver(tmp_path, "teleop") as operator:
        operator.confirm_prompt("follow you")
        assert check_follower_tracks_leader(emulator, 10)
        assert not any(emulator("status")["left_follower"]["torque"])


def test_mismatched_calibration_is_rejected_until_restored(emulator, tmp_path):
    make_calibration("right_leader").save(tmp_path / "calibration/left_leader.json")
    with pytest.raises(RuntimeError, match=r"left_leader: .* hold another calibration"):
        run_etude(tmp_path, "teleop")
    assert not any(emulator("status")["left_follower"]["torque"])
    run_etude(tmp_path, "calibrate", "restore", "left_leader")
    with pytest.raises(RuntimeError, match=r"left_leader: .* outside its calibrated range"):
        run_etude(tmp_path, "teleop")


def show_calibration_poses(emulator, operator, arm):
    for prompt, pose in (("square pose", "0 0 0 0 0 0"), ("every joint", "25 25 25 25 25 25")):
        operator.wait_for_event("prompt", prompt)
        emulator.run_motion_command(f"move {arm} 0.3 {pose}")
        operator.press_key("\n")


def test_joint_calibration_handles_encoder_wrap_and_a_reversed_joint(emulator, tmp_path):
    emulator("reverse left_leader shoulder_lift")
    with CliDriver(tmp_path, "calibrate", "joints", "left_leader") as operator:
        show_calibration_poses(emulator, operator, "left_leader")
        operator.confirm_prompt("both of their stops")
        operator.wait_for_event("prompt", "has not reached both stops")
        for end_stops in np.degrees(JOINT_RANGES_RAD).T:
            emulator.run_motion_command(f"move left_leader 1 {' '.join(map(str, end_stops))}")
            time.sleep(0.1)
        operator.press_key("\n")
        operator.wait_for_event("result")
    measured = Calibration.load(tmp_path / "calibration/left_leader.json")
    expected = make_calibration("left_leader")
    assert [motor.drive_mode for motor in measured.motors] == [0, 1, 1, 0, 0, 0]
    assert (measured.min_positions, measured.max_positions) == (
        pytest.approx(expected.min_positions, abs=2),
        pytest.approx(expected.max_positions, abs=2),
    )
    geometry = Workspace(tmp_path).calibration_store.read("left_leader.geometry", JointGeometry)
    assert geometry.zero == pytest.approx(expected.compute_nominal_geometry().zero, abs=2)

    emulator.run_motion_command("move left_leader 0.5 10 15 5 -60 20 30")
    with CliDriver(tmp_path, "teleop") as operator:
        operator.confirm_prompt("follow you")
        wait_until(lambda: abs(get_angles(emulator)[:5] - [10, 15, 5, -60, 20]).max() < 1.5)


def test_motor_setup_assigns_an_id_and_port_search_updates_the_config(emulator, tmp_path):
    emulator("factory left_leader wrist_roll")
    for joint in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "gripper"):
        emulator(f"kill left_leader {joint}")
    with CliDriver(tmp_path, "calibrate", "motors", "left_leader", "--joint", "wrist_roll") as operator:
        operator.confirm_prompt("wrist_roll servo alone")
        operator.wait_for_event("result")
    with pytest.raises(
        RuntimeError, match="no answer from shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, gripper;"
    ):
        run_etude(tmp_path, "teleop")

    expected_config = (tmp_path / "rig.toml").read_text()
    (tmp_path / "rig.toml").write_text(expected_config.replace("emulator/right_leader", "emulator/unknown"))
    with CliDriver(tmp_path, "calibrate", "ports", "right_leader") as operator:
        operator.confirm_prompt("Plug in")
        operator.wait_for_event("prompt", "Unplug")
        emulator("unplug right_leader")
        operator.press_key("\n")
        operator.confirm_prompt("back in")
        operator.wait_for_event("result")
    assert (tmp_path / "rig.toml").read_text() == expected_config


def test_camera_pose_is_recovered_from_rendered_views(tmp_path):
    with start_emulator(tmp_path, (640, 480)) as emulator:
        errors = measure_camera_pose_errors(Workspace(tmp_path), emulator)
    assert errors["camera_position_error_mm"] < 3
    assert errors["camera_angle_error_degrees"] < 0.5


def test_injected_latencies_are_recovered(emulator, tmp_path):
    assert max(measure_latency_errors(Workspace(tmp_path), emulator).values()) < 5
