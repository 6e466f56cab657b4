"""The interface through which a calibration prompts the operator."""

from collections.abc import Callable, Sequence
from typing import Protocol

TableRows = Sequence[Sequence[object]]  # the first row is the header


class Prompter(Protocol):
    """Displays instructions and waits for the operator's confirmation."""

    def prompt_operator(self, request: str, poll_table: Callable[[], TableRows] = list) -> None:
        """Show `request` and block until Enter. Meanwhile, call `poll_table` repeatedly and show its rows."""
