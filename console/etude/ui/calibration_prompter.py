"""Shows the prompts of a calibration in the terminal."""

import os
import select
import sys
import termios
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.table import Table

from etude.cli.output import print_event
from etude_calibration.prompter import TableRows
from etude_core.errors import EtudeError


def _poll_enter_key(timeout_s: float) -> bool:
    while select.select([0], [], [], timeout_s)[0]:
        if not (byte := os.read(0, 1)):
            raise EtudeError("The input ended before Enter; calibration needs someone at the rig.")
        if byte == b"\n":
            return True
    return False


class TerminalPrompter:
    """Prints calibration prompts as text or JSON, and reads Enter from standard input."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def prompt_operator(self, request: str, poll_table: Callable[[], TableRows] = list) -> None:
        """Print `request`, and show the rows from `poll_table`, whose first is the header, until Enter is pressed."""
        if os.isatty(0):
            termios.tcflush(0, termios.TCIFLUSH)  # an Enter pressed twice must not answer the next request
        print_event(self._as_json, f"{request} Then press Enter.", event="prompt", text=request)
        with Live(
            console=Console(quiet=self._as_json or not sys.stdout.isatty()),
            refresh_per_second=10,
            redirect_stdout=False,
        ) as live:
            while not _poll_enter_key(0.02):
                if rows := poll_table():
                    table = Table(*map(str, rows[0]), box=None)
                    for row in rows[1:]:
                        table.add_row(*map(str, row))
                    live.update(table)
