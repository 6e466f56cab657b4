"""A command's results, as text or as JSON lines."""

import contextlib
import json
import shlex
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude_core.errors import WorkspaceWarning


def escape_unprintable(text: str) -> str:
    """Return `text` with its newlines and control characters written as Python escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextlib.contextmanager
def print_workspace_warnings() -> Iterator[None]:
    """Print each distinct `WorkspaceWarning` in the block once, as one line on stderr."""
    printed_texts: set[str] = set()
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, WorkspaceWarning):
            show_other_warning(message, category, *args, **kwargs)
        elif (text := escape_unprintable(str(message))) not in printed_texts:
            printed_texts.add(text)
            print(f"etude: warning: {text}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=WorkspaceWarning):
        warnings.showwarning = show_warning
        yield


def print_event(as_json: bool, text: str, /, **fields: object) -> None:
    """Print `fields` as one JSON line if `as_json`, and otherwise `text`."""
    line = json.dumps(fields) if as_json else "\n".join(map(escape_unprintable, text.split("\n")))
    print(f"{line}\n", end="", flush=True)  # one write, so that a stop signal cannot separate a line from its newline


def print_result(arguments: Namespace, text: str, next_command: str, /, **fields: object) -> None:
    """Print a command's `result` event, which names `next_command` in a form that can be pasted into a shell."""
    if arguments.workspace != Path.cwd():
        next_command += f" --workspace {shlex.quote(str(arguments.workspace))}"
    print_event(
        arguments.json, f"{text}\nNext: etude {next_command}", event="result", **fields, next=f"etude {next_command}"
    )
