"""`etude score`: plots each episode's progress, and lists the episodes that look failed or mislabeled."""

import contextlib
from argparse import Namespace
from datetime import UTC, datetime

from etude.cli.instruction_parser import parse_instruction
from etude.cli.output import print_result
from etude.datasets.score_sources import create_temporary_workspace, get_label_warning, open_score_source
from etude.reporting.progress_plot import render_progress_plot
from etude.services.standalone_reward import launch_standalone_reward
from etude.training.runs import require_latest_reward
from etude_core.errors import emit_warning
from etude_core.schema.task_names import match_existing_task
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.episode_store import format_damage_warning
from etude_core.storage.workspace import Workspace


def run(arguments: Namespace) -> None:
    """Score `arguments.source`, or the workspace's episodes, with the latest reward."""
    workspace = Workspace(arguments.workspace)
    reward_name = require_latest_reward(workspace)
    instruction = None
    if arguments.instruction is not None:
        instruction = match_existing_task(workspace.episodes.list_summaries(), parse_instruction(arguments.instruction))
    source = open_score_source(arguments.source, workspace, instruction)
    plot_directory = workspace.root / "scores" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
    rows = []
    lines = []
    with (
        create_temporary_workspace(workspace) if arguments.source else contextlib.nullcontext(workspace) as staging,
        launch_standalone_reward(
            staging, reward_name, source.episode_count, arguments.device, arguments.json
        ) as score_episode,
    ):
        for name in source.iter_episodes(staging):
            if not arguments.source and (damage := staging.episodes.find_damage(name)):
                emit_warning(format_damage_warning(name, damage))
                continue
            episode = staging.episodes.load(name)
            outcome = episode.summary.outcome
            progress = score_episode(episode)
            final_progress = float(progress[-1])
            warning = get_label_warning(outcome, progress)
            status_text = warning or "looks finished"
            write_atomically(plot_directory / f"{name}.png", render_progress_plot(episode, progress, status_text))
            rows.append(
                {"episode": name, "outcome": outcome, "final_progress": round(final_progress, 3), "doubt": warning}
            )
            if warning or source.episode_count == 1:
                lines.append(f"{name}  ends at {final_progress:.2f}  {status_text}")
    warning_count = sum(bool(row["doubt"]) for row in rows)
    lines.append(
        f"{warning_count} of {len(rows)} episodes look failed or mislabelled. The plots are in {plot_directory}."
    )
    print_result(arguments, "\n".join(lines), "episodes --browse", episodes=rows, plots=str(plot_directory))
