"""Automatic scene reset: the arm replays a recorded motion, or runs another task's policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from etude.cli.instruction_parser import parse_instruction
from etude.services.event_loop import EventLoop
from etude.session.initial_state_check import InitialStateCheck
from etude.training.runs import TrainingRun
from etude_core.errors import DamagedFileError, EtudeError, emit_warning
from etude_core.schema.episode_records import EpisodeSummary, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import format_damage_warning
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Acknowledgment, UseReset

RESET_DURATION_FACTOR = 1.3  # a reset policy's time limit, relative to its longest demonstration
SCENE_SETTLE_TIME_S = 0.5  # for the scene to come to rest, and for the cameras to show that
REFERENCE_EPISODE_COUNT = 20  # the latest demonstrations, whose first frames are valid initial states


def _list_task_demonstrations(workspace: Workspace, instruction: Instruction) -> list[EpisodeSummary]:
    return [
        episode
        for episode in workspace.list_demonstrations(skip_damaged=False)
        if instruction.task_digest in (variant.task_digest for variant in episode.instructions)
        and workspace.is_own_robot_episode(episode)
    ]


@dataclass(frozen=True)
class ResetPlan:
    """What drives a reset episode, and for how many robot steps."""

    request: UseReset
    instruction: Instruction
    max_steps: int

    @classmethod
    def from_options(cls, workspace: Workspace, motion_episode: str | None, raw_instruction: str | None) -> Self | None:
        """Return the plan for `--reset-motion` or `--reset-instruction`, or None if neither is given."""
        if motion_episode is not None and raw_instruction is not None:
            raise EtudeError("Give --reset-motion or --reset-instruction, not both.")
        if motion_episode is not None:
            summary = workspace.episodes.load(motion_episode).summary
            if summary.outcome != "success" or not summary.step_count:
                raise EtudeError(f"Episode {motion_episode} is not a successful motion; record the reset, and press s.")
            return cls(UseReset(motion=motion_episode), summary.start.instruction, summary.step_count)
        if raw_instruction is None:
            return None
        parse_instruction(raw_instruction)  # rejects placeholders, which the page cannot fill for this instruction
        run = TrainingRun.load(workspace, raw_instruction)
        step_counts = [
            episode.step_count
            for episode in _list_task_demonstrations(workspace, run.instruction)
            if episode.episode in run.pretrain_request.demonstrations.episodes
        ]
        if not step_counts:
            raise EtudeError(f'The policy was never shown "{run.instruction.text}"; record it, and run `etude train`.')
        return cls(
            request=UseReset(policy=run.require_version_path(run.active_version)),
            instruction=run.instruction,
            max_steps=round(RESET_DURATION_FACTOR * max(step_counts)),
        )


class AutoReset:
    """The `ResetStrategy` that runs `plan`, and then compares the scene with the task's known initial states."""

    def __init__(self, event_loop: EventLoop, plan: ResetPlan, task_instruction: Instruction) -> None:
        self._event_loop = event_loop
        self._plan = plan
        self._task_instruction = task_instruction
        self._initial_state_check = InitialStateCheck()

    def load_plan(self) -> None:
        """Send the plan to the policy server, and load the demonstrations' first frames. Call this before any reset."""
        event_loop = self._event_loop
        if not event_loop.robot_spec.allows_auto_start:
            raise EtudeError("This arm resets itself only in a fenced cell; see `fenced` in rig.toml.")
        event_loop.clients.call("policy", self._plan.request, Acknowledgment)
        demonstrations = _list_task_demonstrations(event_loop.workspace, self._task_instruction)
        for summary in demonstrations[-REFERENCE_EPISODE_COUNT:]:
            try:
                episode = event_loop.workspace.episodes.load(summary.episode)
                self._initial_state_check.add_reference_images(
                    {camera.name: next(episode.iter_images(camera.name))[1] for camera in event_loop.robot_spec.cameras}
                )
            except DamagedFileError as error:
                emit_warning(format_damage_warning(summary.episode, str(error)))
            event_loop.clients.process_events(0)  # keeps the heartbeat alive

    def on_reset_confirmed(self) -> None:
        """Add the present images as a valid initial state, so that each false alarm makes the next less likely."""
        if status := self._event_loop.ui_state.robot_status:
            self._initial_state_check.add_reference_images(status.images)

    def reset_scene(self, last_episode: EpisodeSummary, run_reset_episode: Callable[[StartCommand], bool]) -> bool:
        """Run the reset episode, unless a failure left the scene unchanged. Return whether the scene is restored."""
        if last_episode.outcome != "success" and self._check_initial_state():
            return True
        request = StartCommand(
            instruction=self._plan.instruction,
            purpose="reset",
            series="resets",
            max_steps=self._plan.max_steps + self._event_loop.robot_spec.lead_ticks,
            automatic=True,
        )
        if not run_reset_episode(request):
            return False
        is_restored = self._check_initial_state()
        if not is_restored:
            self._event_loop.ui_state.alert_operator("The scene does not look reset; please put it back")
        return is_restored

    def _check_initial_state(self) -> bool:
        self._event_loop.clients.process_events(SCENE_SETTLE_TIME_S)
        status = self._event_loop.ui_state.robot_status
        return status is not None and self._initial_state_check.find_mismatched_camera(status.images) is None
