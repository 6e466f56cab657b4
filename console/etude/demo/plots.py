"""The demo's before-and-after video and its learning curve."""

import io
import textwrap
import warnings
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from etude.ui.state import RECENT_EPISODE_COUNT, compute_success_rate
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.episode_store import EpisodeStore
from etude_core.storage.video import VideoWriter

VIDEO_EPISODE_COUNT = 5  # the first ones, whatever their outcome
PANEL_SIZE_PX = 448
OUTCOME_DISPLAY_TIME_S = 0.8


def _draw_panel(images_by_step: dict[int, np.ndarray], summary: EpisodeSummary, step: int, title: str) -> np.ndarray:
    """Return the latest image at `step`, centered in a captioned square of uint8 [PANEL_SIZE_PX, PANEL_SIZE_PX, 3]."""
    image = images_by_step[max(image_step for image_step in images_by_step if image_step <= step)]
    height, width = (max(1, side * PANEL_SIZE_PX // max(image.shape[:2])) for side in image.shape[:2])
    top = (PANEL_SIZE_PX - height) // 2
    left = (PANEL_SIZE_PX - width) // 2
    panel = np.zeros((PANEL_SIZE_PX, PANEL_SIZE_PX, 3), np.uint8)
    panel[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
    caption = title
    color = (255, 255, 255)
    if step >= summary.step_count:
        caption += f": {summary.outcome}"
        color = (110, 235, 130) if summary.outcome == "success" else (255, 120, 120)
    panel[-40:] = 30
    return cv2.putText(panel, caption, (12, PANEL_SIZE_PX - 13), cv2.FONT_HERSHEY_SIMPLEX, 0.7, color, 1, cv2.LINE_AA)


def write_comparison_video(
    path: Path, store: EpisodeStore, episodes_before: list[EpisodeSummary], episodes_after: list[EpisodeSummary]
) -> None:
    """Write the first camera's view of the same layouts side by side, at the robot's real speed."""
    spec = store.load(episodes_before[0].episode).header.spec
    partial_path = path.with_name(f".{path.name}.partial")
    video = VideoWriter(partial_path, 2 * PANEL_SIZE_PX, PANEL_SIZE_PX, spec.rate_hz / spec.chunk_ticks)
    frame_count = 0

    def read_images(summary: EpisodeSummary) -> dict[int, np.ndarray]:
        return {tick.step: image for tick, image in store.load(summary.episode).iter_images(spec.cameras[0].name)}

    for before, after in list(zip(episodes_before, episodes_after, strict=True))[:VIDEO_EPISODE_COUNT]:
        images_before = read_images(before)
        images_after = read_images(after)
        end_step = max(before.step_count, after.step_count) + round(OUTCOME_DISPLAY_TIME_S * spec.rate_hz)
        for step in range(0, end_step, spec.chunk_ticks):
            left_panel = _draw_panel(images_before, before, step, "Before practice")
            right_panel = _draw_panel(images_after, after, step, "After practice")
            video.add_frame(np.hstack([left_panel, right_panel]), frame_count)
            frame_count += 1
    video.close()
    partial_path.replace(path)


def write_learning_curve(
    path: Path,
    title: str,
    episodes_before: list[EpisodeSummary],
    online_episodes: list[EpisodeSummary],
    episodes_after: list[EpisodeSummary],
    step_count: int,
) -> None:
    """Write a PNG of the moving success rate in practice, with the evaluations at 0 and `step_count` steps."""
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    moving_rates = [
        compute_success_rate(online_episodes[max(0, end - RECENT_EPISODE_COUNT) : end])
        for end in range(1, len(online_episodes) + 1)
    ]
    steps = np.cumsum([episode.step_count for episode in online_episodes])
    label = f"practice with exploration noise, last {RECENT_EPISODE_COUNT} episodes"
    axes.plot(steps, np.array(moving_rates, float), label=label)
    evaluation_rates = np.array([compute_success_rate(episodes_before), compute_success_rate(episodes_after)], float)
    label = f"evaluation on {len(episodes_after)} other layouts"
    axes.plot([0, step_count], evaluation_rates, "o", markersize=9, label=label)
    axes.set(xlabel="steps of practice", ylabel="success", ylim=(-0.05, 1.05))
    axes.set_title(textwrap.fill(title, 70), parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    png_buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(png_buffer, format="png")
    write_atomically(path, png_buffer.getvalue())
