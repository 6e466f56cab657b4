"""`etude record`: collect demonstrations."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.session.operator_session import SessionOptions
from etude.session.teleoperation import record_demonstrations
from etude.training.runs import resolve_instruction
from etude_core.config.training_settings import TrainingSettings
from etude_core.storage.workspace import Workspace

RECOMMENDED_DEMONSTRATION_COUNT = 10  # for each task


def run(arguments: Namespace) -> None:
    """Record at the decision period of `training.toml`, and print the counts of successful demonstrations."""
    workspace = Workspace(arguments.workspace)
    instruction = resolve_instruction(workspace, arguments.instruction)
    options = SessionOptions(
        web_port=arguments.port,
        as_json=arguments.json,
        decision_period_s=TrainingSettings.load(workspace.root).resolve_config("cpu").decision_period_s,
    )
    result = record_demonstrations(workspace, options, instruction, success_count=arguments.episodes)
    print_result(
        arguments,
        f"{result.new_count} new demonstrations, {result.task_count} of this task in all. {result.arm_status}",
        "train" if result.task_count >= RECOMMENDED_DEMONSTRATION_COUNT else "record",
        recorded=result.new_count,
        total=result.task_count,
        arm=result.arm_status,
    )
