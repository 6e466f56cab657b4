"""`etude status`: list the tasks, episode counts, models, versions, disk use and problems."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator

from etude.cli.output import escape_unprintable, print_result
from etude.cli.workspace_argument import require_workspace
from etude.housekeeping.disk_usage import format_size
from etude.housekeeping.status import WorkspaceStatus, collect_status
from etude.training.runs import format_versions


def _iter_lines(status: WorkspaceStatus) -> Iterator[str]:
    for task in status.tasks:
        yield f'"{task.instruction}"'
        for purpose, counts in task.episodes.items():
            outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            yield f"  {purpose:14} {sum(counts.values())} ({outcomes})"
        for run in task.runs:
            frozen_text = "" if run.pinned_version is None else f"; frozen at {run.pinned_version}"
            yield f"  {'versions':14} {format_versions(run.versions)}, from {run.policy}{frozen_text}"
    if not status.tasks:
        yield "There are no episodes."
    yield f"Reward: {status.reward or 'none'}"
    yield f"Policy: {status.policy or 'none'}"
    if other_models := [name for name in status.models if name not in (status.reward, status.policy)]:
        yield f"Other models: {', '.join(other_models)}"
    if status.trashed_episodes or status.unfinished_episodes:
        yield f"Not listed: {status.trashed_episodes} episodes in the trash, {status.unfinished_episodes} unfinished"
    sizes = [f"{name} {format_size(size_bytes)}" for name, size_bytes in status.disk_bytes.items()]
    yield f"Disk: {', '.join(sizes)}; {format_size(status.free_bytes)} free"
    yield from (f"Problem: {problem}" for problem in status.problems)


def run(arguments: Namespace) -> int:
    """Print the status. Return 1 if `--verify` finds a problem, or else 0."""
    status = collect_status(require_workspace(arguments.workspace), verify_files=arguments.verify)
    next_command = "practice" if status.policy else "train" if status.tasks else "record"
    text = "\n".join(map(escape_unprintable, _iter_lines(status)))
    print_result(arguments, text, next_command, **dataclasses.asdict(status))
    return int(arguments.verify and bool(status.problems))
