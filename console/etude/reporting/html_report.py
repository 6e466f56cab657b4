"""Renders a self-contained HTML report, with its learning curves and videos inline so that it can be shared."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from importlib.resources import files

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from etude.reporting.evaluation import EvaluationResult
from etude.reporting.metrics import compute_learning_curve
from etude.training.names import SeriesName
from etude.ui.state import RECENT_EPISODE_COUNT
from etude_core.errors import emit_warning
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.episode_store import EpisodeStore

MAX_VIDEO_BYTES = 20_000_000


def _make_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_curves(practice_episodes: list[EpisodeSummary]) -> str:
    if not (points := list(compute_learning_curve(practice_episodes))):
        return ""
    minutes, success_rate, unaided_success_rate, takeover_rate, cycle_time_s = np.transpose(points)
    figure = Figure(figsize=(11, 3), dpi=110, layout="constrained")
    success_axes, takeover_axes, cycle_axes = figure.subplots(1, 3)
    success_axes.plot(minutes, success_rate, ".-", label="all")
    success_axes.plot(minutes, unaided_success_rate, ".-", label="with no takeover")
    success_axes.legend(frameon=False)
    takeover_axes.plot(minutes, takeover_rate, ".-")
    cycle_axes.plot(minutes, cycle_time_s, ".-")
    cycle_axes.set(title="Cycle time of successes (s)", xlabel="robot minutes")
    cycle_axes.set_ylim(bottom=0)
    for axes, title in ((success_axes, "Success"), (takeover_axes, "Takeover rate (fraction of steps)")):
        axes.set(title=title, xlabel="robot minutes", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    url = _make_data_url("image/png", buffer.getvalue())
    note = f"Each point covers the last {RECENT_EPISODE_COUNT} labelled episodes."
    return f'<img alt="Learning curves" src="{url}"><p class="quiet">{note}</p>'


def _render_video(store: EpisodeStore, title: str, summary: EpisodeSummary) -> str:
    paths = store.list_video_paths(summary.episode)
    if damage := store.find_damage(summary.episode):
        emit_warning(f"The report has no video of episode {summary.episode}: {damage}")
        content = f"<p>Damaged: {escape(summary.episode)}</p>"
    elif not paths:
        content = f"<p>No video: {escape(summary.episode)}</p>"
    elif paths[0].stat().st_size > MAX_VIDEO_BYTES:
        content = f"<p>Too long to include: {escape(summary.episode)}</p>"
    else:
        content = f'<video controls muted src="{_make_data_url("video/mp4", paths[0].read_bytes())}"></video>'
    return f"<figure>{content}<figcaption>{title}: {summary.outcome}, {summary.duration_s:.1f} s</figcaption></figure>"


def _render_evaluations(episodes: list[EpisodeSummary], deleted_episodes: list[EpisodeSummary]) -> str:
    """Render each evaluation's result with its model, since each training numbers its versions from 0."""
    items = []
    for series in dict.fromkeys(SeriesName.parse(episode.start.series) for episode in episodes + deleted_episodes):
        if series and series.kind == "eval":
            description = escape(f"from {series.model}, evaluated {series.timestamp} UTC")
            result = EvaluationResult.from_episodes(series, episodes, deleted_episodes)
            items.append(f"<li>{result}; {description}</li>")
    return f"<ul>{''.join(items)}</ul>"


def _render_task(store: EpisodeStore, episodes: list[EpisodeSummary], deleted_episodes: list[EpisodeSummary]) -> str:
    demonstrations = [one for one in episodes if one.start.purpose == "demonstration" and one.outcome == "success"]
    practice_episodes = [episode for episode in episodes if episode.start.purpose == "practice"]
    evaluations = [episode for episode in episodes if episode.start.purpose == "evaluation"]
    labeled_practice = [episode for episode in practice_episodes if episode.is_labeled]
    episodes_by_title = {
        "A demonstration": demonstrations[-1:],
        "First practice": labeled_practice[:1],
        "Latest practice": labeled_practice[1:][-1:],
        "Latest evaluation": [episode for episode in evaluations if episode.is_labeled][-1:],
    }
    videos = "".join(
        _render_video(store, title, episode) for title, selected in episodes_by_title.items() for episode in selected
    )
    outcome_counts = Counter(episode.outcome for episode in practice_episodes)
    minutes = sum(episode.duration_s for episode in practice_episodes) / 60
    return (
        f"<section><h2>{escape(episodes[-1].start.instruction.text)}</h2>"
        f"<p>{len(demonstrations)} demonstrations, "
        f"and {len(practice_episodes)} practice episodes in {minutes:.1f} robot minutes. "
        f"Not counted: {outcome_counts['discarded']} discarded, {outcome_counts['unlabelled']} interrupted.</p>"
        f"{_render_evaluations(evaluations, deleted_episodes)}{_render_curves(practice_episodes)}"
        f'<div class="pictures">{videos}</div></section>'
    )


def render_report(
    store: EpisodeStore, episodes: list[EpisodeSummary], deleted_episodes: Sequence[EpisodeSummary] = ()
) -> str:
    """Return the page, with one section for each task among `episodes`. `store` has their videos.

    The evaluations among `deleted_episodes` are counted beside the rates that they no longer affect.
    """
    episodes_by_task = defaultdict(list)
    for episode in episodes:
        episodes_by_task[episode.start.instruction.task_digest].append(episode)
    deleted_by_task = defaultdict(list)
    for episode in deleted_episodes:
        deleted_by_task[episode.start.instruction.task_digest].append(episode)
    style = (files("etude.ui.web") / "page.css").read_text()
    sections = "".join(
        _render_task(store, task_episodes, deleted_by_task[digest])
        for digest, task_episodes in episodes_by_task.items()
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Etude report</title><style>{style}</style>'
        f"<h1>Etude report</h1>{sections}</html>"
    )
