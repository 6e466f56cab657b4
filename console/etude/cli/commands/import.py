"""`etude import`: adds a LeRobot dataset's episodes to the workspace as demonstrations, or undoes that."""

import contextlib
from argparse import Namespace
from collections import Counter
from pathlib import Path

from etude.cli.instruction_parser import parse_instruction
from etude.cli.output import escape_unprintable, print_event, print_result
from etude.datasets.import_history import find_latest_import, list_batch_episodes, undo_import
from etude.datasets.import_notes import iter_import_notes
from etude.datasets.import_plan import ImportOptions, ImportPlan
from etude.datasets.importer import DatasetImporter
from etude.datasets.lerobot_reader import LeRobotReader
from etude.ui.line_display import open_display
from etude.ui.state import Stage, UiState
from etude_core.errors import EtudeError
from etude_core.storage.huggingface_hub_io import resolve_path_or_download
from etude_core.storage.workspace import Workspace


def _print_summary(arguments: Namespace, importer: DatasetImporter) -> None:
    plan = importer.plan
    outcome_counts = Counter(episode.outcome for episode in plan.episodes)
    frame_count = sum(episode.step_count for episode in plan.episodes)
    known_count = len(plan.findings["known"])
    notes = list(iter_import_notes(plan))
    if importer.home_pose:
        notes.append("The rig had no home pose, so it is now where these episodes start; `etude teleop` can change it.")
    models = "the reward" if arguments.reward_only else "the reward and the policy"
    verb = "Would import" if arguments.dry_run else "Imported"
    lines = [*notes, f"{verb} {len(plan.episodes)} episodes and {frame_count:,} frames, for {models}."]
    if known_count:
        lines.append(f"{known_count} episodes were in the workspace already.")
    if outcome_counts["failure"]:
        lines.append(f"{outcome_counts['failure']} of the new ones are marked as failures, and are not imitated.")
    text = "\n".join(map(escape_unprintable, lines))
    fields = {
        "episodes": len(plan.episodes),
        "frames": frame_count,
        "failures": outcome_counts["failure"],
        "unlabelled": outcome_counts["unlabelled"],
        "known": known_count,
        "replaced": len(plan.replaced_episodes),
        "dry_run": arguments.dry_run,
        "notes": notes,
    }
    if arguments.dry_run:
        print_event(arguments.json, f"{text}\nNothing was written.", event="result", **fields)
    else:
        print_result(arguments, text, "train reward" if arguments.reward_only else "train", **fields)


def _print_planned_episodes(plan: ImportPlan, as_json: bool) -> None:
    for episode in plan.episodes:
        driver = "policy" if episode.is_policy_driven else "operator"
        text = episode.instructions[0].text
        print_event(
            as_json,
            f"{episode.entry.index:6}  {episode.outcome:10} {driver:8}{episode.step_count:7,} frames  {text}",
            event="episode",
            index=episode.entry.index,
            outcome=episode.outcome,
            driver=driver,
            frames=episode.step_count,
            instruction=text,
        )


def _normalize_source(source: str) -> str:
    """Return the absolute path of a local dataset, or a hub name as it is."""
    path = Path(source).expanduser()
    name = str(path.resolve()) if path.exists() or path.is_absolute() else source
    return name.encode(errors="backslashreplace").decode()  # JSON cannot hold a path's bytes that are not UTF-8


def _undo_import(arguments: Namespace, workspace: Workspace) -> None:
    record = find_latest_import(workspace, arguments.source and _normalize_source(arguments.source))
    episode_count = len(list_batch_episodes(workspace, record))
    description = f"{episode_count} episodes of {escape_unprintable(record.source)} to {workspace.trash.root}"
    if arguments.dry_run:
        print_event(arguments.json, f"Would move {description}.", event="result", removed=episode_count, dry_run=True)
        return
    with workspace.acquire_lock():
        restored_count, has_reverted_home_pose = undo_import(workspace, record)
    lines = [f"Moved {description}. Models that were trained on them are unchanged."]
    if restored_count:
        lines.append(f"Restored the {restored_count} episodes that the import had replaced.")
    if has_reverted_home_pose:
        lines.append("Removed the home pose that the import had set.")
    print_result(arguments, "\n".join(lines), "episodes", removed=episode_count, restored=restored_count)


def _parse_options(arguments: Namespace) -> ImportOptions:
    instruction, default_instruction = (
        None if text is None else parse_instruction(text)
        for text in (arguments.instruction, arguments.default_instruction)
    )
    return ImportOptions(
        reward_only=arguments.reward_only,
        instruction=instruction,
        outcome=arguments.label,
        camera_mapping={robot_name.lower(): dataset_name for robot_name, dataset_name in arguments.camera},
        same_joint_order=arguments.same_order,
        default_instruction=default_instruction,
        same_robot=arguments.same_robot,
        replace_existing=arguments.replace,
        source=_normalize_source(arguments.source),
    )


def run(arguments: Namespace) -> None:
    """Import or preview the dataset `arguments.source` and print what was assumed, or undo an import."""
    workspace = Workspace(arguments.workspace)
    if arguments.undo:
        _undo_import(arguments, workspace)
        return
    if arguments.source is None:
        raise EtudeError("Name the dataset to import: a directory, or a name on the Hugging Face hub.")
    options = _parse_options(arguments)
    dataset = LeRobotReader(resolve_path_or_download(arguments.source, "dataset", arguments.revision))
    with contextlib.nullcontext() if arguments.dry_run else workspace.acquire_lock():
        importer = DatasetImporter(workspace, dataset, options)
        if arguments.dry_run:
            _print_planned_episodes(importer.plan, arguments.json)
        elif importer.plan.episodes:
            stage = Stage("import", "Import", len(importer.plan.episodes), "episodes")
            ui_state = UiState(f"Importing a LeRobot {dataset.info.codebase_version} dataset", stages=[stage])
            with contextlib.closing(open_display(arguments.json)) as display:
                for completed_count in importer.import_episodes():
                    stage.completed_count = completed_count
                    display.render_state(ui_state)
                stage.is_finished = True
                display.render_state(ui_state)
    _print_summary(arguments, importer)
