"""A workspace for the toy plugins, with a home pose and demonstrations of their circular path."""

from pathlib import Path

import numpy as np

from etude.datasets.importer import encode_frames, write_journal
from etude.datasets.lerobot_reader import EpisodeRows
from etude_core.schema.episode_records import EpisodeHeader, Outcome, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.episode_store import Episode, EpisodeWriter, get_video_path
from etude_core.storage.workspace import Workspace
from etude_robot.factory import load_robot_spec
from examples.plugins import toy_plugins
from tests.support.cli_driver import CliDriver, wait_until

INSTRUCTION = Instruction.parse("go round")
CIRCLE_TICK_COUNT = 130  # one revolution
PRACTICE_START_COMMAND = StartCommand(INSTRUCTION, "practice", f"practice.{INSTRUCTION.task_digest}", CIRCLE_TICK_COUNT)


def add_episode(
    workspace: Workspace, name: str, start: StartCommand, frames: list[np.ndarray], outcome: Outcome
) -> None:
    """Store an episode that follows the circle for one tick per frame. `frames` are RGB uint8 [48, 64, 3]."""
    spec = load_robot_spec(workspace)
    path = toy_plugins.compute_circle_points(
        toy_plugins.ANGULAR_SPEED_RAD_S * np.arange(len(frames) + 1) / spec.rate_hz
    )
    writer = EpisodeWriter(
        workspace.episodes.root / name,
        EpisodeHeader(episode=name, robot="toy", spec=spec, generation=0, scene_seed=None, start_time=0.0),
        record_video=False,
    )
    video = get_video_path(writer.directory, "eye")
    encode_frames(
        frames=iter(frames),
        repeat_counts=dict.fromkeys(range(len(frames)), 1),
        path=video,
        camera=spec.cameras[0],
        rate_hz=spec.rate_hz,
    )
    write_journal(writer=writer, spec=spec, rows=EpisodeRows("", path[:-1], path[1:]), start=start, outcome=outcome)


def make_toy_workspace(directory: Path, demonstration_count: int = 2, practice_count: int = 0) -> Workspace:
    """Write a rig file, a home pose and successful episodes into `directory`."""
    workspace = Workspace(directory)
    rng = np.random.default_rng(0)
    workspace.rig_config_path.write_text(toy_plugins.RIG_FILE)
    workspace.calibration_store.write("home", JointPose({"x": toy_plugins.RADIUS, "y": 0.0}))
    start_commands = {
        f"{index}-shown": StartCommand(INSTRUCTION, "demonstration", "shown", CIRCLE_TICK_COUNT)
        for index in range(demonstration_count)
    }
    for name, start in (
        start_commands | {f"1-practised-{index:04}": PRACTICE_START_COMMAND for index in range(practice_count)}
    ).items():
        frames = [
            rng.integers(gray_level, gray_level + 4, (48, 64, 3), np.uint8)
            for gray_level in range(100, 100 + CIRCLE_TICK_COUNT)
        ]
        add_episode(workspace=workspace, name=name, start=start, frames=frames, outcome="success")
    return workspace


def run_evaluation_episode(tick_count: int, workspace: Workspace) -> Episode:
    """Run `etude eval` for `tick_count` actions, resuming after a hold and restarting after a fault."""
    action_log = workspace.root / "sent"
    action_counts = [0]
    action_log.write_text("")
    with CliDriver(workspace.root, "eval", "--episodes", "1") as operator:
        operator.wait_for_event("prompt", "bring the arm home")

        def poll_progress() -> bool:
            action_counts.append(action_log.read_text().count("\n"))
            if action_counts[-1] <= tick_count:
                operator.press_key(
                    "r" if len(action_counts) % 5 == 0 and action_counts[-1] == action_counts[-4] else "\n"
                )
            return action_counts[-1] > tick_count

        wait_until(poll_progress)
        operator.press_key("s")
        wait_until(
            lambda: any(
                summary.is_labeled and summary.start.purpose == "evaluation"
                for summary in workspace.episodes.list_summaries()
            )
        )
    return workspace.episodes.load(workspace.episodes.list_summaries()[-1].episode)
