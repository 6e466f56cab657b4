"""Renames a task, or assigns episodes to another. The caller must hold the workspace lock."""

from msgspec.structs import replace

from etude.training.names import SeriesName
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.schema.instruction import ImagePart, Instruction
from etude_core.schema.task_names import find_task, list_tasks, match_existing_task, replace_images, suggest_task
from etude_core.storage.summary_file import read_recorded_summary
from etude_core.storage.workspace import Workspace


def reinstruct_episodes(workspace: Workspace, names: list[str], instruction: Instruction) -> list[EpisodeSummary]:
    """Give the episodes `names` the task of `instruction`, and return them. Their journals keep the recorded one."""
    store = workspace.episodes
    instruction = match_existing_task(store.list_summaries(), instruction)
    updated = []
    for summary in map(store.read_summary, names):
        if summary.start.purpose == "evaluation":
            raise EtudeError(f"Episode {summary.episode} is an evaluation, whose instruction is part of its result.")
        if summary.start.instruction == instruction:
            updated.append(summary)
            continue
        series = summary.start.series
        if parsed_series := SeriesName.parse(series):
            series = str(SeriesName(parsed_series.kind, instruction.task_digest))
        recorded = read_recorded_summary(store.get_directory(summary.episode))
        is_recorded_task = recorded is not None and recorded.start.instruction.task_digest == instruction.task_digest
        updated.append(
            replace(
                summary,
                start=replace(summary.start, instruction=instruction, series=series),
                image_instruction=recorded.image_instruction if recorded and is_recorded_task else None,
                is_reinstructed=not is_recorded_task,
            )
        )
    for summary in updated:
        store.update_summary(summary)
    return updated


def _rename_instruction(instruction: Instruction, new_name: Instruction) -> Instruction:
    """Return the words of `new_name` with the images and the task digest of `instruction`."""
    renamed = replace_images(new_name, instruction.images)
    original_parts = instruction.original_parts or _strip_images(instruction).parts
    is_original = _strip_images(renamed).parts == original_parts
    return replace(renamed, original_parts=() if is_original else original_parts)


def _strip_images(instruction: Instruction) -> Instruction:
    return replace_images(instruction, [ImagePart(image.text) for image in instruction.images])


def rename_task(workspace: Workspace, old_name: Instruction, new_name: Instruction) -> int:
    """Rename the task `old_name` in every episode, including the trash's, and return the count outside the trash.

    The task's digest and the models' input do not change, so its runs continue.
    """
    summaries = workspace.episodes.list_summaries()
    tasks = list_tasks(summaries)
    if (task := find_task(tasks, old_name)) is None:
        hint = suggest_task(tasks, old_name) or "`etude status` lists them."
        raise EtudeError(f'There is no task "{old_name.text}". {hint}')
    other_tasks = {digest: other for digest, other in tasks.items() if digest != task.task_digest}
    if other := find_task(other_tasks, new_name):
        raise EtudeError(f'"{other.text}" is another task; `etude episodes --instruct` moves episodes to it.')
    if len(new_name.images) != len(task.images):
        raise EtudeError(f"The task has {len(task.images)} image(s); write {{}} for each of them in the new name.")
    trashed = workspace.trash.scan_episodes().summaries
    for store, stored_summaries in ((workspace.episodes, summaries), (workspace.trash, trashed)):
        for summary in stored_summaries:
            if summary.start.instruction.task_digest == task.task_digest:
                instruction = _rename_instruction(summary.start.instruction, new_name)
                store.update_summary(replace(summary, start=replace(summary.start, instruction=instruction)))
    return sum(summary.start.instruction.task_digest == task.task_digest for summary in summaries)
