"""`etude rollback`: return to an earlier policy version, and freeze learning."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.sync.workspace_sync import open_synced_workspace
from etude.training.runs import TrainingRun


def run(arguments: Namespace) -> None:
    """Pin the given version, or else the one before the active version."""
    workspace = open_synced_workspace(arguments.workspace)
    training_run = TrainingRun.load(workspace, arguments.instruction)
    with workspace.acquire_lock():
        version = arguments.version
        if version is None:
            version = training_run.get_previous_version(training_run.active_version)
        training_run.require_version_path(version)
        training_run.pin_version(version)
    latest_version = training_run.versions[-1]
    text = f"Version {version} of {latest_version} is in use. Learning is frozen until you press l in practice."
    print_result(arguments, text, "practice", version=version)
