"""Sessions in which only the operator drives: recording demonstrations, and unrecorded teleoperation."""

from collections.abc import Iterator
from dataclasses import dataclass

from etude.session.episode_runner import EpisodeRunner, format_demonstration_series
from etude.session.operator_session import SessionOptions, open_session
from etude.ui.state import Stage
from etude_core.schema.episode_records import StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace


@dataclass(frozen=True)
class RecordingResult:
    """The counts of successful demonstrations after a recording session."""

    new_count: int
    task_count: int  # of the session's final instruction, in the whole workspace
    arm_status: str


def record_demonstrations(
    workspace: Workspace, options: SessionOptions, instruction: Instruction, success_count: int | None
) -> RecordingResult:
    """Record demonstrations until `success_count` of them have succeeded, or until the quit key."""
    stage = Stage("record", "Demonstrate", total_count=success_count or 0, unit="successes")

    def update_success_count() -> None:
        stage.completed_count = sum(episode.outcome == "success" for episode in stage.episodes)

    with open_session(workspace, options, instruction, server_modules={}, allow_task_change=True) as session:
        event_loop = session.event_loop
        runner = EpisodeRunner(event_loop, session.rig, stage.episodes)

        def iter_requests() -> Iterator[StartCommand]:
            while not stage.total_count or stage.completed_count < stage.total_count:
                yield runner.make_start_request(instruction, "demonstration", format_demonstration_series(instruction))
                update_success_count()

        def run_task() -> None:
            with event_loop.track_stage(stage):
                runner.run_episodes(iter_requests())

        with event_loop.subscribe(on_tick=update_success_count):  # a relabeling changes the count too
            arm_status = session.run_and_park(runner, run_task)
    update_success_count()
    series = format_demonstration_series(event_loop.ui_state.instruction or instruction)
    summaries = workspace.episodes.list_summaries()
    return RecordingResult(
        new_count=stage.completed_count,
        task_count=sum(summary.outcome == "success" and summary.start.series == series for summary in summaries),
        arm_status=arm_status,
    )


def run_teleoperation(workspace: Workspace, options: SessionOptions) -> str:
    """Teleoperate without recording until the quit key. Return a sentence on the arm's state."""
    with open_session(workspace, options, "Teleoperation", server_modules={}) as session:
        runner = EpisodeRunner(session.event_loop, session.rig, episodes=[])

        def run_task() -> None:
            with session.event_loop.track_stage(Stage("teleop", "Teleoperate")):
                runner.run_teleoperation()

        return session.run_and_park(runner, run_task)
