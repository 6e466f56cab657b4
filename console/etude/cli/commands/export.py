"""`etude export`: writes the episodes as a LeRobot dataset, or the policy as ONNX."""

import contextlib
from argparse import Namespace
from pathlib import Path

from etude.cli.instruction_parser import parse_instruction
from etude.cli.output import print_event
from etude.datasets.export_staging import require_empty_destination
from etude.datasets.exporter import export_dataset, select_episodes
from etude.services.standalone_policy import launch_standalone_policy
from etude.services.standalone_reward import launch_standalone_reward
from etude.training.runs import TrainingRun, get_latest_reward
from etude_core.schema.task_names import match_existing_task
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import ExportPolicy, ExportResult


def _export_policy(arguments: Namespace, workspace: Workspace, destination: Path) -> None:
    training_run = TrainingRun.load(workspace, arguments.instruction)
    with launch_standalone_policy(training_run, arguments.version, arguments.device) as policy:
        result = policy.clients.call("policy", ExportPolicy(training_run.instruction), ExportResult)
        cached_path = workspace.root / result.path
        write_atomically(destination, cached_path.read_bytes())
        cached_path.unlink()
    text = f'Wrote the policy for "{training_run.instruction.text}" to {destination}.'
    print_event(arguments.json, text, event="result", model=str(destination))


def _export_episodes(arguments: Namespace, workspace: Workspace, destination: Path) -> None:
    task_digest = None
    if arguments.instruction is not None:
        instruction = parse_instruction(arguments.instruction, allow_placeholders=True)
        task_digest = match_existing_task(workspace.episodes.list_summaries(), instruction).task_digest
    selection = select_episodes(
        workspace,
        task_digest,
        purpose=arguments.only,
        include_failures=arguments.failures,
        include_evaluations=arguments.evaluations,
    )
    names = selection.names
    with contextlib.ExitStack() as stack:
        score_episode = None
        if reward_name := get_latest_reward(workspace):
            score_episode = stack.enter_context(
                launch_standalone_reward(workspace, reward_name, len(names), arguments.device, arguments.json)
            )
        frame_count = export_dataset(workspace, names, destination, arguments.width, score_episode)
    text = f"Wrote {len(names)} episodes and {frame_count:,} frames to {destination}, in LeRobot's format 3.0."
    print_event(
        arguments.json,
        "\n".join([*selection.notes, text]),
        event="result",
        episodes=len(names),
        frames=frame_count,
        dataset=str(destination),
        failures=selection.failure_count,
        omitted_failures=selection.omitted_failure_count,
        omitted_evaluations=selection.omitted_evaluation_count,
    )


def run(arguments: Namespace) -> None:
    """Export the policy if `arguments.destination` ends in .onnx, and otherwise the episodes."""
    workspace = Workspace(arguments.workspace)
    destination = arguments.destination.expanduser().resolve()
    require_empty_destination(destination)
    if destination.suffix.lower() == ".onnx":
        _export_policy(arguments, workspace, destination)
    else:
        _export_episodes(arguments, workspace, destination)
