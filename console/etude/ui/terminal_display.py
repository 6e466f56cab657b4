"""The live terminal display: the stages, the camera, the reward's progress and the keys."""

import time

import cv2
import numpy as np
from rich.color import Color
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.style import Style
from rich.table import Table
from rich.text import Text

from etude.ui.state import RECENT_EPISODE_COUNT, UiState

REDRAW_INTERVAL_S = 0.2
KEYS_PER_LINE = 6  # which fits 80 columns
_BARS = "▁▂▃▄▅▆▇█"
_OUTCOME_MARKS = {
    "success": ("✓", "green"),
    "failure": ("✗", "red"),
    "discarded": ("-", "dim"),
    "unlabelled": ("?", "dim"),
}


def _render_image(image: np.ndarray, row_count: int) -> Text:
    """Render the uint8 [height, width, 3] `image` in `row_count` lines. Each character is two stacked pixels."""
    column_count = round(2 * row_count * image.shape[1] / image.shape[0])
    pixels = cv2.resize(image, (column_count, 2 * row_count), interpolation=cv2.INTER_AREA).tolist()
    text = Text(no_wrap=True)
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
        for top, bottom in zip(upper_row, lower_row, strict=True):
            text.append("▀", Style(color=Color.from_rgb(*top), bgcolor=Color.from_rgb(*bottom)))
        text.append("\n")
    text.rstrip()
    return text


def _render_stages(ui_state: UiState) -> Table:
    table = Table.grid(padding=(0, 1))
    for stage in ui_state.stages:
        table.add_row(
            Text("✓", "green") if stage.is_finished else Text(">", "bold"),
            Text(stage.title),
            ProgressBar(stage.total_count, stage.completed_count, width=14) if stage.total_count else "",
            stage.count_text,
            "" if stage.success_rate is None else f"{stage.success_rate:4.0%} success",
        )
    return table


def _render_status(ui_state: UiState) -> Text:
    text = Text()
    if ui_state.robot_status:
        text.append(f"Arm       {ui_state.arm_text}\n")
    if ui_state.progress_history:
        recent_values = ui_state.progress_history[-24:]
        sparkline = "".join(_BARS[min(int(value * len(_BARS)), len(_BARS) - 1)] for value in recent_values)
        text.append("Progress  ").append(sparkline, "cyan").append(f" {ui_state.progress_history[-1]:.2f}\n")
    if ui_state.stages and ui_state.current_stage.episodes:
        text.append("Episodes  ")
        for episode in ui_state.current_stage.episodes[-RECENT_EPISODE_COUNT:]:
            text.append(*_OUTCOME_MARKS[episode.outcome])
        text.append("\n")
    for name, value in (("Policy", ui_state.policy), ("Loop", ui_state.timing_text)):
        text.append(f"{name:10}{value}\n" if value else "")
    return text.append("\n".join(["", *ui_state.service_lines]), "dim")


def _render_prompt_and_keys(ui_state: UiState) -> Text:
    text = Text()
    if ui_state.robot_status and ui_state.robot_status.stop_reason:
        text.append(f"{ui_state.robot_status.stop_reason}\n", "bold red")
    text.append(f"{ui_state.warning}\n" if ui_state.warning else "", "magenta")
    text.append(f" {ui_state.prompt} " if ui_state.prompt else "", "bold reverse")
    text.append(f"\n{ui_state.last_message}\n", "yellow")
    for index, (key, hint) in enumerate(ui_state.key_hints.values()):
        text.append("\n" if index == KEYS_PER_LINE else "")
        text.append(key.capitalize() if len(key) > 1 else key, "bold").append(f" {hint}  ")
    return text.append(f"\nPage: {ui_state.web_ui_url}" if ui_state.web_ui_url else "", "dim")


class TerminalDisplay:
    """Redraws one screen in place."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, vertical_overflow="crop")
        self._ui_state = UiState()
        self._next_redraw_time = 0.0
        self._message_count = 0
        self._alert_count = 0

    def _render_screen(self, ui_state: UiState) -> RenderableType:
        bottom_panel = Table.grid(padding=(0, 2))
        images = list(ui_state.robot_status.images.values()) if ui_state.robot_status else []
        row_count = min(24, self._console.height - len(ui_state.stages) - 9, (self._console.width - 44) // 2)
        # The web page shows several cameras better. A command with no page, such as the demo, shows the first.
        needs_image = len(images) == 1 or (images and not ui_state.web_ui_url)
        can_show_image = needs_image and row_count >= 8 and self._console.color_system
        image_cells = [_render_image(images[0], row_count)] if can_show_image else []
        bottom_panel.add_row(*image_cells, _render_status(ui_state))
        return Group(
            Text(ui_state.heading, "bold"),
            _render_stages(ui_state),
            _render_prompt_and_keys(ui_state),
            "",
            bottom_panel,
        )

    def render_state(self, ui_state: UiState) -> None:
        """Redraw after a new message or `REDRAW_INTERVAL_S`, and ring the bell for an alert."""
        has_new_message = ui_state.message_count != self._message_count
        has_new_alert = ui_state.alert_count != self._alert_count
        self._ui_state = ui_state
        self._message_count = ui_state.message_count
        self._alert_count = ui_state.alert_count
        if has_new_alert or (has_new_message and ui_state.bell_enabled):
            self._console.bell()
        if has_new_message or time.monotonic() > self._next_redraw_time:
            self._live.start()
            self._live.update(self._render_screen(ui_state), refresh=True)
            self._next_redraw_time = time.monotonic() + REDRAW_INTERVAL_S

    def close(self) -> None:
        """Leave only the heading and the stages on the terminal."""
        self._live.update(Group(Text(self._ui_state.heading, "bold"), _render_stages(self._ui_state)))
        self._live.stop()
