"""The whole workflow from `doctor` to `report` on the Koch emulator, through the real commands and keys."""

import shutil
import time
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import Struct

from etude.training.runs import TrainingRun
from etude_core.storage.safetensors_io import load_tensors
from etude_core.storage.workspace import Workspace
from etude_robot.control.journal_replay import replay_journal
from tests.support.cli_driver import CliDriver, is_workspace_unlocked, run_etude, start_emulator, wait_until

INSTRUCTION = 'Drück den <b>roten</b> "Knopf" [red] & $\\x$'
STEPS_PER_SECOND = 30
NO_MOTION_WINDOW_S = 0.5  # how long the arm is watched for a motion that must not happen


class CheckpointMetadata(Struct):
    episodes: list[str]


def record_demonstration(operator, rig, label_key):
    rig("task press-red")
    operator.confirm_prompt("start")
    operator.wait_for_event("prompt", "You are driving")
    assert rig.run_motion_command("demonstrate")["succeeded"]
    operator.press_key(label_key)


def run_policy_episode(operator, final_key):
    operator.confirm_prompt("start")
    operator.wait_for_event("prompt", "The policy is driving")
    operator.wait_for_steps(STEPS_PER_SECOND)
    operator.press_key(final_key)


def record_and_relabel(root, rig, results):
    with CliDriver(root, "record", "--instruction", INSTRUCTION) as operator:
        operator.wait_for_event("prompt", "follow you")
        operator.teach_home_pose(rig)
        operator.confirm_prompt("home")
        for label_key in "srf":
            record_demonstration(operator, rig, label_key)
        operator.press_key("u")  # immediately, before that episode is stored
        operator.wait_for_event("key", "now unlabelled")
        results.rows_during_recording = run_etude(root, "episodes")
        operator.press_key("s")
        operator.wait_for_event("key", "now labelled success")
        operator.press_key("q")
        results.record_result = operator.wait_for_event("result")


def run_takeover_episode(operator, rig, results):
    operator.confirm_prompt("start")
    operator.wait_for_event("prompt", "The policy is driving")
    operator.wait_for_steps(round(1.5 * STEPS_PER_SECOND))
    results.status_under_policy = rig("status")
    pose = np.array(results.status_under_policy["right_leader"]["angles"]) + np.array([60, 0, 0, 0, 0, 0])
    for _ in range(2):  # the first command moves the leader, and the second holds it there
        rig(f"move right_leader 0.5 {' '.join(map(str, pose))}")
    wait_until(lambda: rig("status")["right_leader"]["angles"][0] > pose[0] - 3)
    for expected_prompt in ("You are driving", "The policy is driving"):
        operator.press_key("\t")
        operator.wait_for_event("prompt", expected_prompt)
        operator.wait_for_steps(STEPS_PER_SECOND)
    operator.press_key("s")


def practice_roll_back_and_kill(workspace, rig, results):
    with CliDriver(workspace.root, "practice", "--set", "sac.utd_ratio=2") as operator:
        operator.confirm_prompt("home")
        run_takeover_episode(operator, rig, results)
        for final_key in "rf ":
            run_policy_episode(operator, final_key)
        operator.wait_for_event("prompt", "HELD")
        held_goals = rig("status")["left_follower"]["goals"]
        operator.press_key("f")
        operator.wait_for_event("prompt", "bring the arm home")
        time.sleep(NO_MOTION_WINDOW_S)
        results.moved_after_hold = rig("status")["left_follower"]["goals"] != held_goals
        wait_until(lambda: operator.fetch_page_state()["policy"] == "version 2, learning")
        operator.press_key("b")
        operator.wait_for_event("policy", "version 1, frozen")
        operator.press_key("l")
        operator.wait_for_event("policy", "version 3, learning")
        operator.process.kill()
    wait_until(lambda: is_workspace_unlocked(workspace.root))
    run_directory = workspace.get_run_directory(TrainingRun.load(workspace, None).name)
    _, results.checkpoint = load_tensors(run_directory / "checkpoint.safetensors", CheckpointMetadata)


def resume_practice_and_park(root):
    with CliDriver(root, "practice") as operator:
        operator.wait_for_event("policy", "version 4, learning")
        operator.press_key("q")
        operator.confirm_prompt("park")
        operator.wait_for_event("result")


def compare_versions(root, results):
    with CliDriver(root, "eval", "--episodes", "1", "--version", "0", "--version", "2") as operator:
        operator.confirm_prompt("home")
        for label_key in "sf":
            run_policy_episode(operator, label_key)
        results.eval_result = operator.wait_for_event("result")
        results.eval_events = operator.events[:-1]


@pytest.fixture(scope="module")
def koch_workflow(tiny_encoder, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("workflow"))
    root = workspace.root
    results = SimpleNamespace(workspace=workspace)
    with start_emulator(root) as rig:
        workspace.pin_encoder_spec(tiny_encoder)
        results.doctor = run_etude(root, "doctor")
        with pytest.raises(RuntimeError, match="no trained policy"):
            run_etude(root, "practice", "--instruction", "press")
        record_and_relabel(root, rig, results)
        run_etude(root, "train", "--updates", "300")
        practice_roll_back_and_kill(workspace, rig, results)
        resume_practice_and_park(root)
        results.rollback = run_etude(root, "rollback", "2")[-1]
        compare_versions(root, results)
        results.report = run_etude(root, "report")[-1]
        rig("bump top 25")
        with pytest.raises(RuntimeError) as camera_error:
            run_etude(root, "calibrate", "moved")
        results.camera_error = str(camera_error.value)
    results.episodes = [workspace.episodes.load(summary.episode) for summary in workspace.episodes.list_summaries()]
    return results


def test_doctor_passes_a_working_rig_and_names_the_next_command(koch_workflow):
    statuses = {line["name"]: line["status"] for line in koch_workflow.doctor[:-1]}
    assert {name for name, status in statuses.items() if status != "ok"} == {"latency", "policy"}
    assert {"left_follower", "right_leader", "camera side", "services", "encoders", "disk"} <= set(statuses)
    assert koch_workflow.doctor[-1]["next"].startswith("etude record")


def test_labels_and_undo_are_stored_in_order(koch_workflow):
    rows = run_etude(koch_workflow.workspace.root, "episodes")
    assert [row["outcome"][0] for row in rows] == list("sds" + "sdff" + "sf")
    assert {row["instruction"] for row in rows} == {INSTRUCTION}
    assert [row["outcome"] for row in koch_workflow.rows_during_recording] == ["success", "discarded", "unlabelled"]
    assert koch_workflow.record_result["recorded"] == 2


def test_every_tick_has_a_frame_from_each_camera_and_replays(koch_workflow):
    for episode in koch_workflow.episodes:
        assert {sum(1 for _ in episode.iter_images(camera)) for camera in ("top", "side")} == {len(episode.ticks)}
        assert replay_journal(episode) == [tick.motion for tick in episode.ticks]


def test_observed_joints_are_aligned_to_the_frame_time(koch_workflow):
    episode = koch_workflow.episodes[0]
    measured = [(tick.inputs.state_time, tick.inputs.state[1]) for tick in episode.ticks]
    decisions = episode.observed_ticks
    # Frames that are newer than every reading so far get the latest.
    times = [min(np.mean(list(tick.frame_times.values())), tick.inputs.state_time) for tick in decisions]
    expected = np.interp(times, *np.transpose(measured))
    aligned, latest = np.transpose([(tick.observed_state[1], tick.inputs.state[1]) for tick in decisions])
    assert np.abs(aligned - expected)[1:].mean() < max(0.1, 0.7 * np.abs(latest - expected)[1:].mean())


def test_leaders_mirror_the_policy(koch_workflow):
    assert all(koch_workflow.status_under_policy["left_leader"]["torque"])
    assert koch_workflow.status_under_policy["left_leader"]["goals"] == pytest.approx(
        koch_workflow.status_under_policy["left_follower"]["goals"], abs=3
    )


def test_takeover_with_an_offset_leader_is_rate_limited_and_drops_stale_chunks(koch_workflow):
    episode = koch_workflow.episodes[3]
    ticks = [tick for tick in episode.ticks if tick.motion]
    operator_indices = [index for index, tick in enumerate(ticks) if tick.motion.source == "operator"]
    first_motion = ticks[operator_indices[0]].motion
    assert abs(first_motion.proposed_action[6] - first_motion.sent_action[6]) > 30  # 200 units are one revolution
    assert (
        np.abs(np.diff(episode.sent_actions, axis=0)) <= np.array(episode.header.spec.action_space.max_step) + 1e-9
    ).all()
    later_actions = {
        action
        for tick in ticks[operator_indices[-1] + 1 :]
        for chunk in tick.inputs.scheduled_chunks
        for action in chunk.actions
    }
    resumed_actions = [
        tick.motion.proposed_action for tick in ticks[operator_indices[0] :] if tick.motion.source == "policy"
    ]
    assert resumed_actions
    assert set(resumed_actions) <= later_actions
    assert episode.summary.operator_steps == len(operator_indices)


def test_label_after_hold_causes_no_motion(koch_workflow):
    assert not koch_workflow.moved_after_hold


def test_discarded_episode_is_excluded_from_training(koch_workflow):
    names = [episode.header.episode for episode in koch_workflow.episodes]
    assert koch_workflow.checkpoint.episodes == [names[3], names[5]]
    assert TrainingRun.load(koch_workflow.workspace, None).pretrain_request.demonstrations.episodes == [
        names[0],
        names[2],
    ]


def test_learning_resumes_from_the_rolled_back_weights(koch_workflow):
    run = TrainingRun.load(koch_workflow.workspace, None)
    first_weights, third_weights = (
        load_tensors(koch_workflow.workspace.root / run.require_version_path(version), Struct)[0] for version in (1, 3)
    )
    assert all(np.array_equal(first_weights[name], third_weights[name]) for name in first_weights)
    assert (koch_workflow.rollback["version"], run.active_version, run.versions) == (2, 2, [0, 1, 2, 3, 4])


def test_blind_comparison_attributes_outcomes_to_the_driving_version(koch_workflow):
    driving_versions = [
        next(chunk.policy_version for tick in episode.ticks for chunk in tick.inputs.scheduled_chunks)
        for episode in koch_workflow.episodes[-2:]
    ]
    assert {score["version"]: score["successes"] for score in koch_workflow.eval_result["versions"]} == {
        driving_versions[0]: 1,
        driving_versions[1]: 0,
    }
    assert koch_workflow.eval_result["versions"][0]["interval"] in (
        [0, pytest.approx(0.7935, abs=1e-3)],
        [pytest.approx(0.2065, abs=1e-3), 1],
    )
    assert not [line for line in koch_workflow.eval_events if "version" in line.get("text", "").lower()]


def test_report_is_self_contained_and_escapes_the_instruction(koch_workflow, browser, tmp_path):
    browser.get(shutil.copy(koch_workflow.report["report"], tmp_path / "alone.html").as_uri())
    assert browser.find_element("tag name", "h2").text == INSTRUCTION
    assert "1 of 1" in browser.find_element("tag name", "ul").text
    widths_script = "return [...document.querySelectorAll('video, img')].map(e => e.videoWidth || e.naturalWidth)"
    wait_until(lambda: all(browser.execute_script(widths_script)))
    assert len(browser.execute_script(widths_script)) == 5


def test_metrics_are_written_for_tensorboard(koch_workflow):
    (event_path,) = koch_workflow.workspace.root.glob("runs/*/tensorboard/events.*")
    assert event_path.read_bytes().count(b"practice/takeover") == 3
    assert any(b"learner/" in path.read_bytes() for path in event_path.parent.glob("learner/events.*"))


def test_set_override_is_saved_with_the_run_and_survives_a_resume(koch_workflow):
    (path,) = koch_workflow.workspace.root.glob("runs/*/training.toml")
    assert tomllib.loads(path.read_text())["sac"]["utd_ratio"] == 2


def test_console_log_names_service_starts_and_weight_swaps(koch_workflow):
    log_text = (koch_workflow.workspace.log_directory / "console.log").read_text()
    assert "Started service learner" in log_text
    assert "from version 2 to version 1" in log_text


def test_camera_shift_is_detected(koch_workflow):
    assert "Camera top has moved" in koch_workflow.camera_error
