"""Progress as lines of text or of JSON, and the choice between those and the live terminal display."""

import sys
import time
from typing import Protocol

from etude.cli.output import print_event
from etude.services.launcher import SERVICE_NAMES
from etude.ui.state import Stage, UiState
from etude.ui.terminal_display import TerminalDisplay


class Display(Protocol):
    """An output for the console's state."""

    def render_state(self, ui_state: UiState) -> None:
        """Show `ui_state`. This is called on every tick, so a display limits its own refresh rate."""

    def close(self) -> None:
        """Restore the terminal."""


class LineDisplay:
    """Prints lines for pipes and logs: one when a stage starts or ends, and one every few seconds in between."""

    PRINT_INTERVAL_S = 5.0

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._previous_values: dict[str, object] = {}
        self._next_print_time = 0.0

    def render_state(self, ui_state: UiState) -> None:
        """Print one event for each part of `ui_state` that has changed."""
        if self._record_change("heading", ui_state.heading):
            print_event(self._as_json, ui_state.heading, event="heading", text=ui_state.heading)
        if self._record_change("page", ui_state.web_ui_url or None):
            print_event(self._as_json, f"Page: {ui_state.web_ui_url}", event="page", url=ui_state.web_ui_url)
        if self._record_change("devices", dict(ui_state.devices) or None):
            text = "; ".join(f"{SERVICE_NAMES[role]} on {device}" for role, device in ui_state.devices.items())
            print_event(self._as_json, f"Services: {text}", event="services", devices=ui_state.devices)
        if self._record_change("message_count", ui_state.message_count or None):
            print_event(self._as_json, ui_state.last_message, event="key", text=ui_state.last_message)
        status = ui_state.robot_status
        if status and self._record_change("stop_reason", status.stop_reason or None) and status.stop_reason:
            print_event(self._as_json, status.stop_reason, event="stop", mode=status.mode, text=status.stop_reason)
        for event, text in (("policy", ui_state.policy), ("prompt", ui_state.prompt), ("warning", ui_state.warning)):
            if self._record_change(event, text) and text:
                print_event(self._as_json, text, event=event, text=text)
        if ui_state.stages:
            stage = ui_state.current_stage
            if (
                self._record_change(f"stage {stage.name}", stage.is_finished)
                or time.monotonic() > self._next_print_time
            ):
                self._next_print_time = time.monotonic() + self.PRINT_INTERVAL_S
                self._print_stage(stage, ui_state.progress_history)

    def close(self) -> None:
        """Do nothing, since this display does not change the terminal."""

    def _record_change(self, key: str, value: object) -> bool:
        """Store `value` under `key`, and return whether it differs from the previous one."""
        is_changed = self._previous_values.get(key) != value
        self._previous_values[key] = value
        return is_changed

    def _print_stage(self, stage: Stage, progress_history: list[float]) -> None:
        details = [stage.count_text] if stage.count_text else []
        if stage.success_rate is not None:
            details.append(f"{stage.success_rate:.0%} success")
        if stage.is_finished:
            details.append("done")
        print_event(
            self._as_json,
            f"{stage.title}: {', '.join(details) or 'started'}",
            event="stage",
            stage=stage.name,
            done=stage.completed_count,
            total=stage.total_count,
            finished=stage.is_finished,
            success=stage.success_rate,
            progress=[round(value, 2) for value in progress_history],
        )


def open_display(as_json: bool) -> Display:
    """Return the live display on a terminal, and the line display for a pipe or if `as_json`."""
    return TerminalDisplay() if sys.stdout.isatty() and not as_json else LineDisplay(as_json)
