"""Terminal keys, global hotkeys and pedals, mostly through `etude record` on the simulated rig."""

import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from rich.console import Console

from etude.ui.input_devices import read_pedal_events
from etude.ui.keyboard import Keyboard, KeyPress
from etude.ui.state import UiState
from etude.ui.terminal_display import TerminalDisplay
from etude_core.errors import EtudeError
from etude_core.transport.messages import RobotStatus
from tests.support.cli_driver import CliDriver, run_etude, wait_until


@pytest.fixture
def sim_workspace(tmp_path):
    run_etude(tmp_path, "init", "sim")
    return tmp_path


def append_rig_config(root, text):
    (root / "rig.toml").write_text((root / "rig.toml").read_text() + text)


def list_outcomes(root):
    return [row["outcome"] for row in run_etude(root, "episodes")]


def start_episode(operator):
    operator.confirm_prompt("start")
    operator.wait_for_event("prompt", "Arrows")


@pytest.mark.e2e
def test_rebound_key_labels_one_episode_despite_auto_repeat(sim_workspace):
    append_rig_config(sim_workspace, '[keys.terminal]\nsuccess = "Y"\n')
    with CliDriver(sim_workspace, "record", "--instruction", "go") as operator:
        operator.confirm_prompt("home")
        start_episode(operator)
        operator.press_key("y")
        time.sleep(0.5)  # a keyboard's delay before it repeats
        for repeat in range(40):
            operator.press_key("\n" if repeat == 5 else "y", held=True)  # Enter, while y is still down
            time.sleep(0.03)
        operator.wait_for_event("prompt", "Arrows")
        operator.press_key("s")
        operator.press_key("f")
        operator.wait_for_event("prompt", "start")
        messages = [line["text"] for line in operator.events if line["event"] == "key"]
    assert messages == ["Going", "Going", "Labelled success", "Going", "Labelled failure"]
    assert list_outcomes(sim_workspace) == ["success", "failure"]


@pytest.mark.e2e
def test_episode_awaits_a_label_at_the_time_limit(sim_workspace):
    (sim_workspace / "rig.toml").write_text(
        (sim_workspace / "rig.toml").read_text().replace("time_limit_s = 20", "time_limit_s = 1")
    )
    with CliDriver(sim_workspace, "record", "--instruction", "go", "--episodes", "1") as operator:
        operator.confirm_prompt("home")
        start_episode(operator)
        operator.wait_for_event("prompt", "Label the episode")
        time.sleep(0.3)
        operator.press_key("s")
        assert operator.wait_for_event("result")["recorded"] == 1
    assert [(row["steps"], row["ending"]) for row in run_etude(sim_workspace, "episodes")] == [(30, "time_limit")]


@pytest.mark.e2e
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_fault_loses_only_the_open_episode(sim_workspace, fault):
    with CliDriver(sim_workspace, "record", "--instruction", "go") as operator:
        operator.confirm_prompt("home")
        start_episode(operator)
        operator.press_key("s")
        start_episode(operator)
        (robot,) = psutil.Process(operator.process.pid).children()
        if fault == "kill":
            robot.kill()
            operator.process.kill()
        else:
            robot.rlimit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))  # every write fails from here on
            assert "cannot be recorded" in operator.wait_for_event("stop")["text"]
            operator.press_key("s")
            operator.wait_for_event("key", "cannot be recorded")
            robot.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
            operator.confirm_prompt("home")
            start_episode(operator)
            operator.press_key("f")
            operator.wait_for_event("prompt", "start")
    assert list_outcomes(sim_workspace) == (["success"] if fault == "kill" else ["success", "failure"])


@pytest.mark.e2e
@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool")
def test_global_keys_label_but_never_start_motion(sim_workspace):
    append_rig_config(sim_workspace, '[keys.global]\ngo = "f8"\nsuccess = "F9"\n')
    with subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True) as server:
        display = {"DISPLAY": f":{server.stdout.readline().strip()}"}
        try:
            with CliDriver(sim_workspace, "record", "--instruction", "go", environment=display) as operator:
                operator.confirm_prompt("home")
                operator.wait_for_event("prompt", "start")
                subprocess.run(["xdotool", "key", "F8"], env=os.environ | display, check=True)
                operator.wait_for_event("key", "never starts motion")
                operator.press_key("\n")
                operator.wait_for_event("prompt", "Arrows")
                subprocess.run(["xdotool", "key", "F9"], env=os.environ | display, check=True)
                operator.wait_for_event("prompt", "bring the arm home")
                wait_until(lambda: list_outcomes(sim_workspace) == ["success"])
        finally:
            server.terminate()


def test_pedal_is_debounced_and_holds_on_disconnection():
    def iter_events():
        for time_s, code, value in ((1, 30, 1), (1.01, 30, 0), (1.02, 30, 1), (1.5, 30, 2), (2, 31, 1), (3, 30, 1)):
            yield SimpleNamespace(type=1, code=code, value=value, timestamp=lambda time_s=time_s: time_s)
        raise OSError

    presses = []
    read_pedal_events(iter_events(), {30: "success"}, presses.append)
    assert presses == [KeyPress("success", "pedal"), KeyPress("success", "pedal"), KeyPress("hold", "pedal")]


@pytest.mark.parametrize(
    ("bindings", "message"), [({"success": "q"}, "both success and quit"), ({"hold": "f13"}, "allowed")]
)
def test_invalid_binding_is_rejected(bindings, message):
    with pytest.raises(EtudeError, match=message):
        Keyboard(bindings)


def test_terminal_does_not_interpret_markup(monkeypatch, capsys):
    monkeypatch.setattr("etude.ui.terminal_display.Console", lambda **_: Console(force_terminal=True, width=100))
    display = TerminalDisplay()
    heading = '[red]Drück[/] <b>"es"</b> :smile:'
    display.render_state(UiState(heading))
    display.close()
    assert heading in capsys.readouterr().out


@pytest.mark.parametrize(("web_ui_url", "expects_image"), [("", True), ("http://127.0.0.1:8000/token/", False)])
def test_terminal_shows_the_first_of_two_cameras_only_without_a_page(monkeypatch, capsys, web_ui_url, expects_image):
    console_options = {"force_terminal": True, "color_system": "truecolor", "width": 100, "height": 40}
    monkeypatch.setattr("etude.ui.terminal_display.Console", lambda **_: Console(**console_options))
    images = dict.fromkeys(("corner", "wrist"), np.zeros((48, 64, 3), np.uint8))
    display = TerminalDisplay()
    display.render_state(UiState(web_ui_url=web_ui_url, robot_status=RobotStatus("arm", "idle", "", 0, (), 0, images)))
    display.close()
    assert ("▀" in capsys.readouterr().out) == expects_image


@pytest.mark.e2e
def test_start_key_restarts_a_dead_robot_without_moving_it_and_is_logged(sim_workspace):
    with CliDriver(sim_workspace, "record", "--instruction", "go") as operator:
        operator.confirm_prompt("home")
        operator.wait_for_event("prompt", "start")
        (robot,) = psutil.Process(operator.process.pid).children()
        robot.kill()
        operator.confirm_prompt("revive the robot")
        operator.confirm_prompt("to start")
        operator.confirm_prompt("home")
        assert not list_outcomes(sim_workspace)
        start_episode(operator)
    log_text = (sim_workspace / "logs" / "console.log").read_text()
    assert "Restarting the robot process" in log_text
    assert log_text.count("Started service robot") == 2
