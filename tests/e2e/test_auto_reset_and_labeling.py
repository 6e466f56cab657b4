"""Practice with fewer key presses on the Koch emulator: the arm resets the scene, and a detector labels."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from etude.session.auto_labeler import AutoLabeler
from etude.session.auto_reset import ResetPlan
from etude.session.initial_state_check import InitialStateCheck
from etude.ui.state import UiState
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import DetectorValidation, ProgressEvent, RobotStatus
from examples.plugins import toy_plugins
from tests.support import in_process_cli, toy_workspace
from tests.support.cli_driver import CliDriver, run_etude, start_emulator, wait_until
from tests.support.factories import make_start_command, write_episode
from tests.support.scripted_operator import ScriptedOperator, record_demonstrations, teach_koch_home


@pytest.fixture(scope="module")
def practice_session(tiny_encoder, tmp_path_factory):
    """The recorded motion presses a button that springs back, so it leaves the scene unchanged."""
    workspace = Workspace(tmp_path_factory.mktemp("unattended"))
    results = SimpleNamespace()
    with start_emulator(workspace.root) as rig:
        workspace.pin_encoder_spec(tiny_encoder)
        record_demonstrations(workspace.root, rig, "press-red", 1, teach_koch_home)
        run_etude(workspace.root, "train", "--updates", "100")
        (motion,) = workspace.episodes.list_summaries()
        with CliDriver(workspace.root, "practice", "--reset-motion", motion.episode) as operator:
            operator.confirm_prompt("home")
            operator.confirm_prompt("start")
            operator.wait_for_event("prompt", "The policy is driving")
            operator.wait_for_steps(9)
            operator.press_key("s")
            operator.wait_for_event("prompt", "resetting the scene")
            operator.wait_for_event("prompt", "The policy is driving")  # with no key pressed
            operator.press_key("s")
            operator.wait_for_event("prompt", "resetting the scene")
            rig("board 200 0 5")
            operator.wait_for_event("key", "does not look reset")
            operator.confirm_prompt("start")
            operator.wait_for_event("prompt", "The policy is driving")
            operator.press_key("s")
            operator.wait_for_event("prompt", "resetting the scene")
            operator.press_key(" ")
            operator.wait_for_event("prompt", "bring the arm home")
            held_goals = rig("status")["left_follower"]["goals"]
            time.sleep(0.5)  # no motion may happen in this interval
            results.moved_after_hold = rig("status")["left_follower"]["goals"] != held_goals
    results.episodes = [workspace.episodes.load(summary.episode) for summary in workspace.episodes.list_summaries()]
    return results


def test_reset_motion_is_replayed_and_next_episode_starts_only_if_the_scene_matches(practice_session):
    starts = [(episode.summary.start.purpose, episode.summary.start.automatic) for episode in practice_session.episodes]
    assert starts[1::2] == [("practice", False), ("practice", True), ("practice", False)]
    assert starts[2::2] == [("reset", True)] * 3
    recorded = practice_session.episodes[0]
    replayed = practice_session.episodes[2]
    assert replayed.sent_actions[-1] == pytest.approx(recorded.sent_actions[-1], abs=1)
    assert not any(episode.summary.is_labeled for episode in practice_session.episodes[2::2])


def test_hold_aborts_the_reset(practice_session):
    assert not practice_session.moved_after_hold
    assert practice_session.episodes[-1].summary.step_count < practice_session.episodes[2].summary.step_count


def test_validated_detector_labels_a_success_and_the_operator_can_override_it(tiny_encoder, tmp_path):
    workspace = toy_workspace.make_toy_workspace(tmp_path)
    camera = toy_plugins.Camera(64, 48, 30)
    workspace.pin_encoder_spec(tiny_encoder)
    for index, outcome in enumerate(("success", "failure") * 15):
        frames = [camera.render_image(is_lamp_on=outcome == "success" and tick == 12) for tick in range(13)]
        toy_workspace.add_episode(
            workspace, f"1-labeled-{index}", toy_workspace.PRACTICE_START_COMMAND, frames, outcome
        )
    in_process_cli.etude(tmp_path, "train", "--updates", "20")
    with CliDriver(tmp_path, "practice", "--detect") as operator:
        operator.wait_for_event("key", "labels from now on")
        ScriptedOperator(operator).advance_to_policy_control()
        operator.wait_for_steps(30)
        assert len(workspace.episodes.list_summaries()) == 32
        (tmp_path / "lamp").touch()
        operator.wait_for_event("prompt", "start")
        latest = workspace.episodes.list_summaries()[-1]
        assert (latest.outcome, latest.is_auto_labeled) == ("success", True)
        operator.press_key("f")
        wait_until(lambda: workspace.episodes.read_summary(latest.episode).outcome == "failure")
    assert not workspace.episodes.read_summary(latest.episode).is_auto_labeled


@pytest.mark.parametrize(
    ("motion", "text", "message"),
    [("failed", None, "not a successful"), ("..", None, "no episode"), ("a", "b", "both")],
)
def test_invalid_reset_option_is_rejected(tmp_path, motion, text, message):
    write_episode(Workspace(tmp_path).episodes, "failed", [1.0] * 5, "failure")
    with pytest.raises(EtudeError, match=message):
        ResetPlan.from_options(Workspace(tmp_path), motion, text)


def test_initial_state_check_tolerates_reference_variation_and_brightness():
    def make_images(column, brightness=1.0):
        image = np.full((240, 320, 3), 150.0)
        image[100:120, column : column + 20] = 20, 20, 200
        return {"top": (brightness * image).astype(np.uint8)}

    check = InitialStateCheck()
    assert check.find_mismatched_camera(make_images(100)) == "top"
    for column in (92, 108):
        check.add_reference_images(make_images(column))
    assert [
        check.find_mismatched_camera(images) for images in (make_images(100), make_images(108, 0.7), make_images(140))
    ] == [
        None,
        None,
        "top",
    ]


@pytest.mark.parametrize(
    ("mode", "prediction", "is_validated", "expected"),
    [
        ("running", ("now", 6, "success"), True, "success"),
        ("running", ("now", 6, "success"), False, None),
        ("running", ("old0", 6, "success"), True, None),
        ("running", ("now", 9, "failure"), True, None),
        ("operator", ("now", 6, "success"), True, None),
        ("awaiting_label", ("now", 9, "failure"), True, "failure"),
        ("awaiting_label", ("now", 6, "failure"), True, None),
        ("awaiting_label", ("now", 9, "unsure"), True, None),
    ],
)
def test_detector_labels_only_when_validated_confident_and_current(mode, prediction, is_validated, expected):
    ui_state = UiState(robot_status=RobotStatus("arm", mode, "", 9, (), 0, {}))
    validation = DetectorValidation(30, 0, 1.0, is_validated)
    clients = SimpleNamespace(send_request=lambda role, request, on_reply: on_reply(validation))
    episodes = [
        EpisodeSummary(f"old{index}", make_start_command(), None, "success", "label", 9, 0.9, 0) for index in range(30)
    ]
    labeler = AutoLabeler(clients, ui_state, episodes)
    labeler.update_detector()
    ui_state.latest_progress = ProgressEvent("arm", prediction[0], 0.5, *prediction[1:])
    assert labeler.detect_outcome() == expected
