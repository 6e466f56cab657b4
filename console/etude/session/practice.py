"""Real-time practice: online training on the robot, with the operator's labels and interventions."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from etude.reporting.learner_metrics import LearnerMetricsLog
from etude.reporting.metrics import TensorBoardLogger
from etude.services.event_loop import EventLoop
from etude.services.launcher import SERVER_MODULES
from etude.session.auto_labeler import AutoLabeler
from etude.session.auto_reset import AutoReset, ResetPlan
from etude.session.episode_runner import EpisodeRunner
from etude.session.learner_coordinator import LearnerCoordinator
from etude.session.operator_session import SessionOptions, open_session
from etude.training.runs import TrainingRun
from etude.ui.state import Stage
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import save_run_config
from etude_core.schema.episode_records import StartCommand
from etude_core.transport.messages import Pretrain


@dataclass(frozen=True)
class PracticeOptions:
    """The settings of one practice session."""

    session: SessionOptions
    config: TrainingConfig
    episode_count: int | None = None  # of new episodes; None continues until the quit key
    reset_plan: ResetPlan | None = None
    use_detector: bool = False
    use_ranking: bool = False


@dataclass(frozen=True)
class PracticeResult:
    """The state at the end of a practice session."""

    stage: Stage  # with all of the task's practice episodes
    arm_status: str  # a sentence
    learner_error: str  # empty unless the learner's latest request failed
    learner_warnings: list[str]


def _pretrain_if_missing(event_loop: EventLoop, request: Pretrain) -> None:
    """Train the policy of a task with no demonstration, which `etude train` does not make."""
    if not event_loop.workspace.get_model_path(request.model).exists():
        event_loop.train_model(request)
        event_loop.clients.wait_for_sync()


def run_practice(run: TrainingRun, options: PracticeOptions) -> PracticeResult:
    """Practice `run` until the quit key, or until `options.episode_count` more episodes are stored."""
    workspace = run.workspace
    run_directory = workspace.get_run_directory(run.name)
    episodes = [episode for episode in workspace.episodes.list_summaries() if episode.start.series == run.series]
    stage = Stage(
        name="practice",
        title="Practise",
        total_count=len(episodes) + options.episode_count if options.episode_count else 0,
        unit="episodes",
        completed_count=len(episodes),
        episodes=episodes,
    )
    with (
        open_session(workspace, options.session, run.instruction, SERVER_MODULES) as session,
        contextlib.closing(TensorBoardLogger(run_directory / "tensorboard")) as curve_log,
        contextlib.closing(LearnerMetricsLog(run_directory / "tensorboard")) as learner_log,
    ):
        event_loop = session.event_loop
        learner = LearnerCoordinator(
            event_loop, run, episodes, config=options.config, on_update=learner_log.write_update
        )
        labeler = AutoLabeler(event_loop.clients, event_loop.ui_state, episodes if options.use_detector else [])
        auto_reset = AutoReset(event_loop, options.reset_plan, run.instruction) if options.reset_plan else None
        runner = EpisodeRunner(
            event_loop,
            session.rig,
            episodes,
            reset_strategy=auto_reset,
            outcome_detector=labeler,
            listeners=(learner, labeler),
            key_handlers=learner.key_handlers,
        )

        def iter_requests() -> Iterator[StartCommand]:
            while not stage.total_count or len(episodes) < stage.total_count:
                labeler.update_detector()
                yield runner.make_start_request(run.instruction, "practice", run.series)
                stage.completed_count = len(episodes)
                curve_log.log_episodes(episodes)

        def run_task() -> None:
            _pretrain_if_missing(event_loop, run.pretrain_request)
            save_run_config(options.config, run_directory)
            with event_loop.track_stage(stage):
                event_loop.select_reward(run.pretrain_request.reward, use_ranking=options.use_ranking)
                learner.open_run()
                if auto_reset:
                    auto_reset.load_plan()
                runner.run_episodes(iter_requests())

        curve_log.log_episodes(episodes)
        try:
            arm_status = session.run_and_park(runner, run_task)
        finally:
            curve_log.log_episodes(episodes)
    return PracticeResult(stage, arm_status, event_loop.ui_state.learner_error, event_loop.ui_state.learner_warnings)
