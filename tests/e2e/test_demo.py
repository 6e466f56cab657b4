"""`etude demo` through its real processes and sockets, with small stages and small encoders."""

import fcntl
import os
import pty
import select
import shutil
import signal
import termios
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from msgspec import Struct

from etude_core.config.training_config import SacConfig
from etude_core.encoders.runtime import Encoders
from etude_core.storage.safetensors_io import load_tensors
from etude_core.storage.video import read_video
from etude_core.storage.workspace import Workspace
from etude_learner.data.trajectory import Trajectory
from etude_policy.models.policy import Policy
from etude_robot.control.journal_replay import replay_journal
from tests.support.demo_process import DemoProcess, load_episodes, run_demo
from tests.support.reference_actions import compute_learner_velocities

STEP_COUNT = SacConfig().warmup_steps + 130
INSTRUCTION = 'Ferme le robinet "[b]$\\x$" ../是'
ARGUMENTS = ("--steps", str(STEP_COUNT), "--instruction", INSTRUCTION, "--device", "cpu")


class CheckpointMetadata(Struct):
    episodes: list[str]
    updates: int


def load_weights(path):
    return {name: value.tolist() for name, value in load_tensors(path, Struct)[0].items()}


def load_checkpoints(root):
    return [load_tensors(path, CheckpointMetadata)[1] for path in sorted(root.glob("runs/*/checkpoint.safetensors"))]


@pytest.fixture(scope="module")
def finished_run(tiny_encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("demo") / "my workspace é"
    return root, run_demo(tiny_encoder, root, *ARGUMENTS)


@pytest.fixture
def workspace_copy(finished_run, tmp_path):
    """A copy elsewhere, as a user might move a workspace."""
    return shutil.copytree(finished_run[0], tmp_path / "copy")


def test_the_result_matches_the_stored_episodes(finished_run):
    root, result = finished_run
    practice = load_episodes(root, "practice")
    evaluations = load_episodes(root, "evaluation")
    successes = [episode.summary.outcome == "success" for episode in evaluations]
    assert (result["success_before"], result["success_after"]) == (np.mean(successes[:3]), np.mean(successes[3:]))
    assert result["steps"] == STEP_COUNT == sum(len(episode.sent_actions) for episode in practice)
    assert result["instruction"] == practice[0].summary.start.instruction.text == INSTRUCTION
    assert 0 <= result["success_during"] <= 1 < result["seconds"]
    assert len(list(read_video(Path(result["video"])))) > 30
    assert cv2.imdecode(np.fromfile(result["curve"], np.uint8), cv2.IMREAD_COLOR).std() > 10


def test_evaluations_repeat_layouts_that_are_held_out_from_practice(finished_run):
    def read_first_images(purpose):
        return [
            next(episode.iter_images("corner"))[1].astype(int) for episode in load_episodes(finished_run[0], purpose)
        ]

    evaluation_images = read_first_images("evaluation")
    assert all(
        np.array_equal(before, after)
        for before, after in zip(evaluation_images[:3], evaluation_images[3:], strict=True)
    )
    assert not any(np.array_equal(one, other) for one in evaluation_images for other in read_first_images("practice"))


def test_lock_step_keeps_the_update_to_data_ratio(finished_run):
    practice = load_episodes(finished_run[0], "practice")
    decision_count = sum(len(Trajectory.from_episode(episode).durations) for episode in practice)
    assert load_checkpoints(finished_run[0])[0].updates == SacConfig().utd_ratio * decision_count
    versions = [
        {plan.policy_version for tick in episode.ticks for plan in tick.inputs.scheduled_chunks} for episode in practice
    ]
    assert versions == [{max(0, index - 1)} for index in range(len(practice))]


def test_the_served_policy_gives_the_learners_actions(finished_run, tiny_encoder):
    root, result = finished_run
    encoders = Encoders(tiny_encoder, root / "cache", "cpu")
    paths = root / "models/policy-rewind.safetensors", Path(result["video"]).with_name("policy.safetensors")
    before, after = load_episodes(root, "evaluation")[::3]
    assert not np.array_equal(before.sent_actions, after.sent_actions)
    for path, episode in zip(paths, (before, after), strict=True):
        policy = Policy.load(path, tiny_encoder)
        trajectory = Trajectory.from_episode(episode)
        actions = compute_learner_velocities(policy, episode, Workspace(root), encoders)
        assert actions[:-1].numpy() == pytest.approx(trajectory.velocities, abs=1e-4)


def test_journals_replay_to_the_same_commands(finished_run):
    for episode in load_episodes(finished_run[0], "demonstration") + load_episodes(finished_run[0], "practice"):
        assert replay_journal(episode) == [tick.motion for tick in episode.ticks]


def test_a_finished_run_is_not_repeated(finished_run, workspace_copy, tiny_encoder):
    second_result = run_demo(tiny_encoder, workspace_copy, *ARGUMENTS)
    assert Workspace(workspace_copy).episodes.list_summaries() == Workspace(finished_run[0]).episodes.list_summaries()
    assert all(
        second_result[key] == finished_run[1][key]
        for key in ("success_before", "success_after", "success_during", "steps")
    )


def test_the_sparse_reward_is_a_separate_run_and_needs_no_reward_model_or_cache(
    finished_run, workspace_copy, tiny_encoder
):
    shutil.rmtree(workspace_copy / "cache")
    (workspace_copy / "models/reward-rewind.safetensors").unlink()
    assert run_demo(tiny_encoder, workspace_copy, *ARGUMENTS, "--reward", "sparse", "--steps", "80")["steps"] == 80
    assert len(load_episodes(workspace_copy, "demonstration")) == len(load_episodes(finished_run[0], "demonstration"))
    assert len(load_checkpoints(workspace_copy)) == 2
    assert not (workspace_copy / "models/reward-rewind.safetensors").exists()


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_ctrl_c_at_any_stage_cleans_up_and_the_command_resumes(finished_run, tiny_encoder, tmp_path):
    conditions_by_stage = {
        "start": lambda: True,
        "demonstrations": lambda: len(list(tmp_path.glob("episodes/*"))) > 1,
        "reward": (tmp_path / "models/reward-rewind.training.safetensors").exists,
        "pretraining": (tmp_path / "models/policy-rewind.training.safetensors").exists,
        "practice": lambda: load_checkpoints(tmp_path) and len(load_checkpoints(tmp_path)[0].episodes) > 3,
        "after": lambda: True,
    }
    for stage, condition in conditions_by_stage.items():
        with DemoProcess(tiny_encoder, tmp_path, "--json", *ARGUMENTS) as demo:
            demo.read_until(stage=stage)
            wait_until(condition)
            os.killpg(demo.process.pid, signal.SIGINT)
            assert demo.wait_for_exit() == (130, ["Stopped. Run the same command to carry on."])

    assert run_demo(tiny_encoder, tmp_path, *ARGUMENTS)["steps"] == STEP_COUNT
    for model in ("models/reward-rewind.safetensors", "models/policy-rewind.safetensors"):
        assert load_weights(tmp_path / model) == load_weights(finished_run[0] / model)
    trainable_names = [
        e.header.episode
        for e in load_episodes(tmp_path, "practice")
        if e.summary.is_labeled and Trajectory.from_episode(e)
    ]
    assert load_checkpoints(tmp_path)[0].episodes == trainable_names


def test_services_do_not_outlive_a_killed_console(workspace_copy, tiny_encoder):
    with DemoProcess(tiny_encoder, workspace_copy, "--json", "--seed", "1") as demo:
        demo.read_until(stage="practice")
        services = demo.list_services()
        assert len(services) == 4
        assert [directory.stat().st_mode & 0o777 for directory in demo.temporary_directory.iterdir()] == [0o700]
        assert not [connection for process in services for connection in process.net_connections("inet")]
        demo.process.kill()
        wait_until(lambda: not demo.list_services())
        assert demo.wait_for_exit() == (-signal.SIGKILL, [])


def test_a_dead_service_is_named(workspace_copy, tiny_encoder):
    with DemoProcess(tiny_encoder, workspace_copy, "--json", "--seed", "1") as demo:
        demo.read_until(stage="practice")
        next(process for process in demo.list_services() if "etude_policy" in process.cmdline()).kill()
        status, (line,) = demo.wait_for_exit()
    assert status == 1
    assert "policy server died" in line


def test_the_keys_work_on_a_terminal(workspace_copy, tiny_encoder):
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    terminal_attributes = termios.tcgetattr(terminal)
    output = bytearray()

    def has_output(text):
        while select.select([keyboard], [], [], 0)[0]:
            output.extend(os.read(keyboard, 65536))
        return text.encode() in output

    def press_keys(keys, expected_text):
        has_output("")
        output.clear()
        os.write(keyboard, keys)
        wait_until(lambda: has_output(expected_text))

    def list_outcomes():
        return [
            s.outcome
            for s in Workspace(workspace_copy).episodes.list_summaries()
            if s.start.series.startswith("hammer")
        ]

    streams = {"stdin": terminal, "stdout": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with DemoProcess(
        tiny_encoder, workspace_copy, "--task", "hammer", environment={"TERM": "xterm"}, **streams
    ) as demo:
        wait_until(lambda: has_output("discard") and has_output("Progress"))
        for key, outcome in ((b"S", "success"), (b"r", "discarded"), (b"f", "failure")):
            count = len(list_outcomes())
            press_keys(key, f"Episode labelled {outcome}")
            wait_until(lambda count=count: not has_output("\0") and len(list_outcomes()) > count + 2)
        press_keys(b"\x1b[F ", "HELD")  # the End key is no f
        outcomes_at_hold = list_outcomes()
        wait_until(lambda: output.count(b"HELD") > 5 or has_output("\0"))
        assert list_outcomes() == outcomes_at_hold
        press_keys(b"\r", "Going on")
        wait_until(lambda: not has_output("\0") and len(list_outcomes()) > len(outcomes_at_hold) + 1)
        os.write(keyboard, b"q")
        wait_until(lambda: not has_output("\0") and psutil.Process(demo.process.pid).status() == psutil.STATUS_ZOMBIE)
        assert demo.wait_for_exit()[0] == 0

    assert termios.tcgetattr(terminal) == terminal_attributes
    assert (list_outcomes().count("success"), list_outcomes().count("discarded")) == (1, 1)
    discarded = next(
        e.header.episode for e in load_episodes(workspace_copy, "practice") if e.summary.outcome == "discarded"
    )
    assert not any(discarded in checkpoint.episodes for checkpoint in load_checkpoints(workspace_copy))
