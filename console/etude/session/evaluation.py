"""Real-time evaluation of one policy version, or a blind comparison of two."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from etude.reporting.evaluation import EvaluationResult
from etude.services.launcher import SERVER_MODULES
from etude.session.episode_runner import EpisodeRunner
from etude.session.operator_session import SessionOptions, open_session
from etude.training.names import SeriesName
from etude.training.runs import TrainingRun
from etude.ui.state import Stage
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import StartCommand
from etude_core.transport.messages import Acknowledgment, ScoreEpisode, ServiceRole, UsePolicy


@dataclass(frozen=True)
class EvaluationOptions:
    """The settings of one evaluation session."""

    session: SessionOptions
    episode_count: int  # for each version
    versions: tuple[int, ...] = ()  # empty selects the active version
    use_ranking: bool = False


def run_evaluation(run: TrainingRun, options: EvaluationOptions) -> tuple[list[EvaluationResult], str]:
    """Evaluate `run`. Return each version's result, and a sentence on the arm's state."""
    policy_paths = {version: run.require_version_path(version) for version in options.versions or [run.active_version]}
    versions = list(policy_paths)
    if len(versions) > 2:
        raise EtudeError(f"eval compares at most two versions, but --version names {versions}.")
    timestamp = f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
    series_names = {
        version: SeriesName("eval", run.instruction.task_digest, run.pretrain_request.model, timestamp, version)
        for version in versions
    }
    stage = Stage("eval", "Evaluate", total_count=options.episode_count * len(versions), unit="episodes")
    reward_model = run.pretrain_request.reward
    modules: dict[ServiceRole, str] = {role: module for role, module in SERVER_MODULES.items() if role != "learner"}

    def compute_results() -> list[EvaluationResult]:
        return [EvaluationResult.from_episodes(name, stage.episodes) for name in series_names.values()]

    with open_session(run.workspace, options.session, run.instruction, modules) as session:
        event_loop = session.event_loop
        runner = EpisodeRunner(event_loop, session.rig, stage.episodes)

        def iter_requests() -> Iterator[StartCommand]:
            """Sample each version in proportion to its remaining episodes, so that the order is unpredictable."""
            while any(remaining := [max(0, options.episode_count - result.episodes) for result in compute_results()]):
                (version,) = random.choices(versions, weights=remaining)
                event_loop.clients.call("policy", UsePolicy(policy_paths[version]), Acknowledgment)
                yield runner.make_start_request(run.instruction, "evaluation", str(series_names[version]))
                stage.completed_count = sum(result.episodes for result in compute_results())
                if reward_model:
                    event_loop.clients.send_request("reward", ScoreEpisode(reward_model, stage.episodes[-1].episode))

        def run_task() -> None:
            with event_loop.track_stage(stage):
                event_loop.select_reward(reward_model, use_ranking=options.use_ranking)
                event_loop.ui_state.policy = f"version {versions[0]}" if len(versions) == 1 else "one of two, hidden"
                runner.run_episodes(iter_requests())

        arm_status = session.run_and_park(runner, run_task)
    return compute_results(), arm_status
