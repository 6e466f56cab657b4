"""`etude rename`: change a task's name, and keep its runs."""

from argparse import Namespace

from etude.cli.instruction_parser import parse_instruction
from etude.cli.output import print_result
from etude.cli.workspace_argument import require_workspace
from etude.housekeeping.task_editing import rename_task


def run(arguments: Namespace) -> None:
    """Rename the task `arguments.old_name` to `arguments.new_name`."""
    workspace = require_workspace(arguments.workspace)
    old_name = parse_instruction(arguments.old_name, allow_placeholders=True)
    new_name = parse_instruction(arguments.new_name, allow_placeholders=True)
    with workspace.acquire_lock():
        episode_count = rename_task(workspace, old_name, new_name)
    text = f'The task is now "{new_name.text}", in {episode_count} episodes. Its policy and its versions are unchanged.'
    print_result(arguments, text, "status", instruction=new_name.text, episodes=episode_count)
