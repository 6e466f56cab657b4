"""`etude practice`: improve the policy on the robot."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.session.auto_reset import ResetPlan
from etude.session.operator_session import SessionOptions
from etude.session.practice import PracticeOptions, run_practice
from etude.sync.workspace_sync import open_synced_workspace
from etude.training.runs import TrainingRun
from etude_core.config.training_settings import TrainingSettings, get_default_config
from etude_core.errors import emit_warning


def run(arguments: Namespace) -> int:
    """Resolve the run's config, practice, and print the totals. Return 1 if the learner was failing, or else 0."""
    settings = TrainingSettings.load(arguments.workspace, arguments.set)
    workspace = open_synced_workspace(arguments.workspace)
    training_run = TrainingRun.load(workspace, arguments.instruction, for_practice=True)
    pretraining_config = training_run.pretrain_request.config or get_default_config("small", "layout")
    options = PracticeOptions(
        session=SessionOptions(
            device=arguments.device,
            web_port=arguments.port,
            as_json=arguments.json,
            decision_period_s=pretraining_config.decision_period_s,
        ),
        config=settings.resolve_run_config(pretraining_config, workspace.get_run_directory(training_run.name)),
        episode_count=arguments.episodes,
        reset_plan=ResetPlan.from_options(workspace, arguments.reset_motion, arguments.reset_instruction),
        use_detector=arguments.detect,
        use_ranking=arguments.rank,
    )
    result = run_practice(training_run, options)
    for warning in result.learner_warnings:
        emit_warning(warning)
    stage = result.stage

    minutes = sum(episode.duration_s for episode in stage.episodes) / 60
    version = training_run.active_version
    text = f"{len(stage.episodes)} episodes in {minutes:.1f} robot minutes; version {version} is in use. "
    if result.learner_error:
        text += f"The learner was NOT LEARNING: {result.learner_error} The episodes are stored. "
    print_result(
        arguments,
        text + result.arm_status,
        "status --verify" if result.learner_error else "eval",
        episodes=len(stage.episodes),
        minutes=minutes,
        version=version,
        success=stage.success_rate,
        arm=result.arm_status,
        learner_error=result.learner_error or None,
    )
    return int(bool(result.learner_error))
