"""Plots an episode's progress under thumbnails of its frames."""

import io
import textwrap
import warnings

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from etude.datasets.score_sources import SUCCESS_PROGRESS_THRESHOLD
from etude_core.storage.episode_store import Episode

THUMBNAIL_COUNT = 6
THUMBNAIL_SIZE_PX = 134


def render_progress_plot(episode: Episode, progress: np.ndarray, status_text: str) -> bytes:
    """Return a PNG of `progress` [observed ticks], with the first camera's frames at the marked times."""
    spec = episode.header.spec
    ticks = episode.observed_ticks
    times_s = np.array([tick.step for tick in ticks]) / spec.rate_hz
    indices = np.linspace(0, len(ticks) - 1, THUMBNAIL_COUNT).round().astype(int)
    steps = {ticks[index].step for index in indices}
    frames = {tick.step: image for tick, image in episode.iter_images(spec.cameras[0].name) if tick.step in steps}
    figure = Figure(figsize=(10, 4.4), dpi=90)
    # The thumbnails are positioned in px, since axes for each would take longer than the scoring.
    for column, index in enumerate(indices):
        frame = Image.fromarray(frames[ticks[index].step])
        thumbnail = ImageOps.pad(frame, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), color="white")
        left_px = 54 + (THUMBNAIL_SIZE_PX + 5) * column
        figure.figimage(np.asarray(thumbnail), left_px, 190)
        caption = f"{times_s[index]:.1f} s: {progress[index]:.2f}"
        figure.text(
            left_px + THUMBNAIL_SIZE_PX / 2, 196 + THUMBNAIL_SIZE_PX, caption, fontsize=9, ha="center", transform=None
        )
    axes = figure.add_axes((0.06, 0.11, 0.92, 0.34), xlabel="seconds", ylabel="progress", ylim=(-0.05, 1.05))
    axes.axhline(SUCCESS_PROGRESS_THRESHOLD, color="grey", linestyle=":")
    axes.plot(times_s, progress, "o-", markevery=indices.tolist())
    title = textwrap.shorten(episode.summary.start.instruction.text, 110)
    figure.suptitle(f"{title}\n{episode.summary.episode}: {status_text}", parse_math=False, fontsize=11)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 1})
    return buffer.getvalue()
