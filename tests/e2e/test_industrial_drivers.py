"""The industrial drivers against their emulators, in real time. No assertion depends on the machine's speed."""

import contextlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from etude import diagnostics
from etude_core.config.rig_config import load_rig_config
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import LabelCommand, ModeCommand
from etude_core.storage.workspace import Workspace
from etude_robot.control.journal_replay import replay_journal
from etude_robot.drivers.industrial.arm import IndustrialArm
from etude_robot.factory import open_rig
from tests.support import flexiv_api_check
from tests.support.cli_driver import CliDriver, start_emulator, wait_until
from tests.support.industrial_emulators import (
    IMAGE_SIZE_PX,
    get_collision_free_z_range,
    launch_with_random_policy,
    record_sdk_calls,
    start_teleoperation,
    start_workcell_emulator,
    stream_with_fanuc_ucl,
    update_rig_config,
    wait_until_stationary,
)


@contextlib.contextmanager
def start_lenient_emulator(root, kind, *options, **settings):
    """Start an emulator whose controller tolerates late commands, as a loaded machine causes them."""
    with start_workcell_emulator(root, kind, *options, **settings) as emulator:
        if kind == "fanuc":
            emulator("patient on")
        yield emulator


def connect_arm(root):
    return contextlib.closing(IndustrialArm(Workspace(root), load_rig_config(root / "rig.toml")))


def get_fault(arm):
    return arm.read().fault or ""


def rotate_j2(arm, emulator, degrees, grip):
    goal = arm.read().state[[arm.state_names.index(f"j{number}") for number in range(1, 7)]] + degrees * np.eye(6)[1]

    def send_and_check_arrival():
        arm.send(np.array([*[0] * 6, grip, *goal]))
        assert not get_fault(arm)
        return np.allclose(emulator("status")["joints"], goal, atol=0.02) and arm.read().state[6] == grip

    wait_until(send_and_check_arrival)
    arm.read()


def test_emulator_tracks_a_motion_streamed_by_fanuc_ucl(tmp_path):
    with start_emulator(tmp_path, IMAGE_SIZE_PX, "fanuc", "--dialect", "classic") as emulator:
        assert (emulator.ports["ready"], emulator.ports["stream_port"], emulator.ports["rmi_port"]) == (
            True,
            60015,
            16001,
        )
        emulator("patient on")
        initial_position = emulator("status")["joints"]
        goal, _ = stream_with_fanuc_ucl(duration_s=0.8)
        status = wait_until_stationary(emulator)
    assert np.abs(np.subtract(goal, initial_position)).min() > 0.5
    assert (status["joints"], status["alarms"]) == (pytest.approx(goal, abs=0.01), [])


@pytest.mark.parametrize(
    "settings",
    [{}, {"fanuc__dialect": "classic", "fanuc__gripper": "do"}, {"fanuc__motion": "rmi"}],
    ids=["fanuc", "classic", "rmi"],
)
def test_fanuc_moves_grips_latches_stops_and_closes_without_alarm(tmp_path, settings):
    with start_lenient_emulator(tmp_path, "fanuc", **settings) as emulator:
        with connect_arm(tmp_path) as arm:
            emulator("lose 3")
            rotate_j2(arm, emulator, -2, grip=100)
            for stop_input, expected_text in (
                ("estop", "emergency stop is pressed"),
                ("pendant", "pendant is enabled"),
            ):
                emulator(f"{stop_input} on")
                wait_until(lambda: expected_text in get_fault(arm))  # noqa: B023
                emulator(f"{stop_input} off")
                stop_position = wait_until_stationary(emulator)["joints"]
                arm.send(np.array([*[0] * 7, *np.add(stop_position, 1)]))
                assert wait_until_stationary(emulator)["joints"] == pytest.approx(stop_position, abs=1e-3)
                assert arm.read().clearable
                arm.clear_fault()
                wait_until(lambda: not get_fault(arm))
            assert emulator("status")["opening"] < 1  # clearing a fault does not open the gripper
            emulator("forget")
            rotate_j2(arm, emulator, 1, grip=0)
        status = wait_until_stationary(emulator)
        assert (status["alarms"], status["opening"]) == ([], pytest.approx(70, abs=1))


def test_fanuc_reports_setup_errors_and_supports_protocol_version_1(tmp_path):
    with start_lenient_emulator(tmp_path, "fanuc", fanuc__dialect="classic") as emulator:
        update_rig_config(tmp_path, fanuc__address="127.0..1")
        with pytest.raises(EtudeError, match=r"fanuc\.address is '127\.0\.\.1'"):
            connect_arm(tmp_path)
        update_rig_config(tmp_path, fanuc__address="127.0.0.1")
        emulator("j3 link")
        with pytest.raises(EtudeError, match=r'set fanuc\.j3 = "link"'):
            connect_arm(tmp_path)
        emulator("j3 horizon")
        emulator("alarm srvo-004")
        with connect_arm(tmp_path) as arm:  # an existing alarm is not reset automatically
            assert get_fault(arm) == "The fence is open; leave the cell and close it (SRVO-004)."
            with pytest.raises(EtudeError, match="Another program is connected"):
                connect_arm(tmp_path)
        update_rig_config(tmp_path, fanuc__dialect="fanuc", fanuc__rmi_port=0, fanuc__gripper="none")
        with pytest.raises(EtudeError, match=r"try the other fanuc\.dialect.*J519"):
            connect_arm(tmp_path)

        update_rig_config(tmp_path, fanuc__dialect="classic")
        emulator("version 1")
        emulator("reset")
        emulator("forget")
        with connect_arm(tmp_path) as arm:  # in single precision, with no RMI
            rotate_j2(arm, emulator, -2, grip=0)
        assert emulator("status")["alarms"] == []


def test_missing_box_prevents_motion_and_doctor_reports_tcp_position(tmp_path):
    with start_lenient_emulator(tmp_path, "fanuc", cell__y_mm=None):
        workspace = Workspace(tmp_path)
        with pytest.raises(EtudeError, match=r"set cell\.y_mm"), open_rig(workspace):
            pass
        with pytest.raises(EtudeError, match=r"set cell\.y_mm"):
            connect_arm(tmp_path)
        box_result, arm_result, *_ = diagnostics.check_devices(workspace, load_rig_config(workspace.rig_config_path))
    assert (box_result.status, arm_result.status) == ("fail", "ok")
    assert "the tip is at [550, 0, -180] mm" in arm_result.text


def resume_until(console, condition):
    """Wait for `condition`, and resume whenever load on the machine has caused a hold."""

    def resume_and_check():
        if console.status.mode == "holding":
            console.clients.send_message("robot", ModeCommand("resume"))
        return condition()

    console.wait_until(resume_and_check)


@pytest.mark.parametrize("kind", ["fanuc", "flexiv"])
def test_arm_brakes_and_holds_when_any_process_is_lost(tmp_path, kind):
    def assert_stops_and_stays():
        console.wait_until(lambda: console.status.mode != "running" and emulator("status")["speed"] < 0.05)
        stop_position = emulator("status")["tip"]
        console.heartbeat_enabled = True
        console.run_event_loop(0.4)
        assert emulator("status")["tip"] == pytest.approx(stop_position, abs=0.1)

    def start_motion():
        console.clear_fault()
        console.clients.wait_for_reply("robot", LabelCommand("failure"))
        console.clients.wait_for_reply("robot", ModeCommand("resume"))
        console.start_random_episode(600)
        resume_until(console, lambda: console.status.mode == "running" and emulator("status")["speed"] > 40)

    with start_lenient_emulator(tmp_path, kind, cell__z_mm=get_collision_free_z_range(kind)) as emulator:
        with launch_with_random_policy(workspace := Workspace(tmp_path)) as console:
            robot = psutil.Process(console.processes["robot"].pid)
            start_motion()
            console.heartbeat_enabled = False
            assert_stops_and_stays()

            start_motion()
            robot.suspend()
            wait_until_stationary(emulator)
            robot.resume()
            assert_stops_and_stays()
            assert any("sent no command" in reason for reason in console.stop_reasons)

            start_motion()
            console.processes["policy"].kill()
            assert_stops_and_stays()

            console.clients.wait_for_reply("robot", LabelCommand("failure"))
            console.clear_fault()
            console.clients.send_message("robot", ModeCommand("teleoperate"))
            emulator("push held 0 1")
            console.wait_until(lambda: emulator("status")["speed"] > 40)
            (driver,) = robot.children()
            robot.kill()
            wait_until(lambda: not driver.is_running() or driver.status() == psutil.STATUS_ZOMBIE)
        status = wait_until_stationary(emulator)
        workcell = console.spec.workcell
    assert status["alarms"] == []
    assert (np.array(status["top_rates"]) <= 1.001 * np.array([30, 200, 2000])).all()
    assert np.less(workcell.low, status["lowest"]).all()
    assert np.less(status["highest"], workcell.high).all()
    episode = workspace.episodes.load(workspace.episodes.list_summaries()[0].episode)
    assert replay_journal(episode) == [tick.motion for tick in episode.ticks]


def test_flexiv_faults_on_contact_force_and_can_retreat(tmp_path):
    settings = {"cell__z_mm": [-50, 230]}
    with (
        start_lenient_emulator(tmp_path, "flexiv", **settings) as emulator,
        launch_with_random_policy(Workspace(tmp_path)) as console,
    ):
        assert console.status.state[console.spec.state_names.index("force_z")] == pytest.approx(0, abs=0.1)  # zeroed
        console.clients.send_message("robot", ModeCommand("teleoperate"))
        emulator("task lift-cube")
        emulator("push held 0.3 -0.3 -1")
        console.wait_until(lambda: emulator("status")["tip"][2] < 60)
        emulator("push held 0 0 -0.35")
        console.wait_until(lambda: console.status.clearable)
        assert "over its limit of 30 N" in console.status.stop_reason
        console.wait_until(lambda: emulator("status")["speed"] < 1)
        emulator("push held 0 0 1")
        console.run_event_loop(0.3)
        assert emulator("status")["tip"][2] < 1  # until the operator clears the fault
        assert emulator("status")["force"] < 30 < emulator("status")["top_force"]
        console.clear_fault()
        console.clients.send_message("robot", ModeCommand("teleoperate"))
        console.wait_until(lambda: emulator("status")["tip"][2] > 20)
        assert emulator("status")["alarms"] == []


def test_flexiv_recording_requires_enter_before_every_motion(tmp_path):
    with (
        start_lenient_emulator(tmp_path, "flexiv") as emulator,
        CliDriver(tmp_path, "record", "--instruction", "press it") as operator,
    ):
        initial_position = emulator("status")["tip"]
        start_teleoperation(operator, "flexiv")
        operator.press_key("x")
        wait_until(lambda: emulator("status")["tip"][2] < initial_position[2] - 1)
        assert wait_until_stationary(emulator)["tip"] == pytest.approx(
            np.subtract(initial_position, (0, 0, 5)), abs=0.2
        )
        operator.press_key("h")
        operator.confirm_prompt("bring the arm home")
        operator.confirm_prompt("start")
        operator.wait_for_event("prompt", "You are driving")
        assert emulator.run_motion_command("demonstrate")["succeeded"]
        emulator("estop on")
        operator.wait_for_event("stop", "emergency stop is pressed")
        operator.press_key("s")
        emulator("estop off")
        operator.confirm_prompt("clear the fault")
        operator.wait_for_event("prompt", "bring the arm home")
        assert wait_until_stationary(emulator)["tip"][2] < 30
        operator.press_key("\n")
        wait_until(lambda: emulator("status")["speed"] > 20)
        os.kill(operator.process.pid, signal.SIGKILL)
        assert wait_until_stationary(emulator)["tip"][2] < initial_position[2] - 10
    (summary,) = Workspace(tmp_path).episodes.list_summaries()
    assert (summary.outcome, summary.operator_steps) == ("success", summary.step_count)


@pytest.mark.parametrize("sdk", ["1.7", "1.9"])
def test_flexiv_sdk_calls_match_the_real_wheel(tmp_path, sdk):
    """1.9 is installed. The description of 1.7 was printed by `flexiv_api_check.py` under that wheel."""
    wheels = {"1.7": json.loads((Path(__file__).parents[1] / "data" / "flexivrdk" / "1.7.0.json").read_text())}
    wheels["1.9"] = flexiv_api_check.describe_sdk()
    calls = record_sdk_calls(tmp_path, sdk)
    assert list(flexiv_api_check.find_mismatches(calls, wheels.pop(sdk))) == []
    assert {"ClearFault", "Move", "SendCartesianMotionForce", "Stop"} < {call["method"] for call, _ in calls}
    (other_wheel,) = wheels.values()
    assert {text.split(":")[0] for text in flexiv_api_check.find_mismatches(calls, other_wheel)} == {
        "Robot.SendJointPosition"
    }
