"""`etude episodes`: list, browse or edit the episodes."""

import contextlib
import json
import signal
import threading
from argparse import Namespace
from typing import get_args

from etude.cli.instruction_parser import parse_instruction
from etude.cli.output import escape_unprintable, print_event, print_result
from etude.cli.workspace_argument import require_workspace
from etude.housekeeping.task_editing import reinstruct_episodes
from etude.housekeeping.trash import delete_episodes, restore_episodes
from etude.housekeeping.trimming import trim_episode
from etude.reporting.episode_rows import make_episode_row
from etude.services.console_log import open_console_log
from etude.ui.state import UiState
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome
from etude_core.storage.workspace import Workspace


def _serve_browser(workspace: Workspace, port: int, as_json: bool) -> None:
    from etude.ui.web.server import WebUi  # slow to import, and the listing does not need it

    ui_state = UiState("Episodes")
    relabel_lock = threading.Lock()

    def relabel_episode(episode_name: str, outcome: Outcome) -> None:
        with relabel_lock:
            workspace.episodes.relabel_episode(episode_name, outcome)

    web_ui = WebUi(workspace, ui_state, on_key_press=lambda press: None, on_relabel=relabel_episode)
    with workspace.acquire_lock(), open_console_log(workspace), web_ui.serve_web_ui(port):
        url = ui_state.web_ui_url
        print_event(as_json, f"Open {url} and press Ctrl-C when done.", event="page", url=url)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


def _relabel_episode(arguments: Namespace, workspace: Workspace) -> None:
    episode_name = arguments.label[0]
    outcome = arguments.label[1].lower()
    if outcome not in get_args(Outcome):
        raise EtudeError(f"The outcome of --label is {outcome!r}, which is not one of {', '.join(get_args(Outcome))}.")
    with workspace.acquire_lock():
        summary = workspace.episodes.relabel_episode(episode_name, outcome)
    next_command = "train" if summary.start.purpose == "demonstration" else "practice"
    print_result(arguments, f"{episode_name} is now {outcome}.", next_command, **make_episode_row(summary))


def _delete_episodes(arguments: Namespace, workspace: Workspace) -> None:
    names = list(dict.fromkeys(arguments.delete))
    with workspace.acquire_lock():
        delete_episodes(workspace, names)
    text = f"Moved {len(names)} episode(s) to {workspace.trash.root}; `etude episodes --restore` moves them back."
    print_result(arguments, text, "episodes --trash", deleted=names)


def _restore_episodes(arguments: Namespace, workspace: Workspace) -> None:
    names = list(dict.fromkeys(arguments.restore))
    with workspace.acquire_lock():
        replaced_names = restore_episodes(workspace, names)
    lines = [f"Restored {len(names)} episode(s)."]
    lines += [f"{name}, a copy of the same recording, is now in the trash." for name in replaced_names]
    print_result(arguments, "\n".join(lines), "episodes", restored=names, deleted=replaced_names)


def _trim_episode(arguments: Namespace, workspace: Workspace) -> None:
    name, *times = arguments.trim
    try:
        start_s, end_s = map(float, times)
    except ValueError:
        raise EtudeError(f"START and END of --trim are {times}; give them in seconds, such as 1.5 8.") from None
    with workspace.acquire_lock():
        summary = trim_episode(workspace, name, start_s, end_s)
    text = f"{summary.episode} has {summary.duration_s:.1f} s and the label {summary.outcome}; {name} is in the trash."
    next_command = "train" if summary.start.purpose == "demonstration" else "practice"
    print_result(arguments, text, next_command, **make_episode_row(summary), deleted=[name])


def _reinstruct_episodes(arguments: Namespace, workspace: Workspace) -> None:
    *names, raw_instruction = arguments.instruct
    if not names:
        raise EtudeError("--instruct takes one or more episodes, and then the instruction.")
    instruction = parse_instruction(raw_instruction)
    with workspace.acquire_lock():
        summaries = reinstruct_episodes(workspace, list(dict.fromkeys(names)), instruction)
    instruction_text = summaries[0].start.instruction.text
    text = f'{len(summaries)} episode(s) now have the instruction "{instruction_text}".'
    print_result(arguments, text, "train", episodes=[one.episode for one in summaries], instruction=instruction_text)


def _repair_episodes(arguments: Namespace, workspace: Workspace) -> None:
    with workspace.acquire_lock():
        repairs = workspace.episodes.repair_episodes()
    text = "\n".join(map(escape_unprintable, repairs)) or "There is no summary or directory name to repair."
    print_result(arguments, text, "status --verify", repairs=repairs)


def _print_episodes(arguments: Namespace, workspace: Workspace) -> None:
    summaries = (workspace.trash if arguments.trash else workspace.episodes).list_summaries()
    if arguments.json:
        print("".join(json.dumps(make_episode_row(summary)) + "\n" for summary in summaries), end="")
        return
    lines = [
        f"{summary.episode}  {summary.start.purpose:13} {summary.outcome:10}{summary.duration_s:6.1f} s "
        f"{escape_unprintable(summary.start.instruction.text)}"
        for summary in summaries
    ]
    print_result(arguments, "\n".join([*lines, f"{len(lines)} episodes."]), "episodes --browse" if lines else "record")


def run(arguments: Namespace) -> None:
    """Serve the episode browser with `--browse`, make the edit that a flag selects, or else list the episodes."""
    workspace = require_workspace(arguments.workspace)
    if arguments.browse:
        _serve_browser(workspace, arguments.port, arguments.json)
    elif arguments.label:
        _relabel_episode(arguments, workspace)
    elif arguments.delete:
        _delete_episodes(arguments, workspace)
    elif arguments.restore:
        _restore_episodes(arguments, workspace)
    elif arguments.trim:
        _trim_episode(arguments, workspace)
    elif arguments.instruct:
        _reinstruct_episodes(arguments, workspace)
    elif arguments.repair:
        _repair_episodes(arguments, workspace)
    else:
        _print_episodes(arguments, workspace)
