"""`etude eval`: measure the success rate of one policy version, or compare two."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.reporting.statistics import compute_fisher_p_value
from etude.session.evaluation import EvaluationOptions, run_evaluation
from etude.session.operator_session import SessionOptions
from etude.sync.workspace_sync import open_synced_workspace
from etude.training.runs import TrainingRun


def run(arguments: Namespace) -> None:
    """Evaluate, and print each version's success rate with its confidence interval."""
    training_run = TrainingRun.load(open_synced_workspace(arguments.workspace), arguments.instruction)
    pretraining_config = training_run.pretrain_request.config
    options = EvaluationOptions(
        session=SessionOptions(
            device=arguments.device,
            web_port=arguments.port,
            as_json=arguments.json,
            decision_period_s=pretraining_config.decision_period_s if pretraining_config else 0.0,
        ),
        episode_count=arguments.episodes,
        versions=tuple(arguments.version or ()),
        use_ranking=arguments.rank,
    )
    results, arm_status = run_evaluation(training_run, options)

    lines = [str(result) for result in results]
    fields = results[0].json_fields
    if len(results) == 2:
        p_value = compute_fisher_p_value(*((result.successes, result.episodes) for result in results))
        fields = {"versions": [result.json_fields for result in results], "p": p_value}
        lines.append(f"Chance alone would give a difference this large {p_value:.1%} of the time.")
    print_result(arguments, "\n".join([*lines, arm_status]).strip(), "report", **fields, arm=arm_status)
