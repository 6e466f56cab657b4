"""Describes what an import assumes, converts and leaves out."""

import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from etude.datasets.dataset_profile import parse_camera_name
from etude.datasets.import_plan import Finding, ImportPlan
from etude.datasets.lerobot_reader import ACTION_COLUMN, STATE_COLUMN
from etude.datasets.robot_types import get_robot_family

MAX_LISTED_EPISODES = 10
MAX_NON_LATIN_FRACTION = 0.2  # of a sentence's letters

_TEMPLATES: dict[Finding, str] = {
    "no_instruction": "No valid sentence, so left out: {episodes}. --default-instruction gives such episodes one.",
    "repeated": "Duplicates of earlier episodes of the dataset, so left out: {episodes}.",
    "known_as_recorded": "Recorded in this workspace, so left out whatever the flags: {episodes}.",
    "known_with_differences": (
        "In the workspace already, and NOT changed to the label, instruction, cameras or rig of this import: "
        "{episodes}. Pass --replace to import them again."
    ),
    "known_under_other_task": (
        "The workspace has the same states and actions under another sentence: {episodes}. "
        "To keep only the new sentence, import again with --replace."
    ),
    "assumed_success": "The dataset records no outcomes, so success is assumed for {episodes}; --label overrides that.",
    "unlabelled": "No clear outcome, so not trained on until labelled with `etude episodes`: {episodes}.",
    "policy_driven": "A policy drove all or part of {episodes}; only interventions count as the operator's.",
    "paired_by_timestamp": "Rows and frames differ in number, so they are paired by timestamp in {episodes}.",
    "joined_tasks": "The rows have several tasks, which are joined into one sentence, in {episodes}.",
}


def _format_episodes(indices: Iterable[int]) -> str:
    ordered = sorted(indices)
    suffix = f" and {len(ordered) - MAX_LISTED_EPISODES} more" if len(ordered) > MAX_LISTED_EPISODES else ""
    return f"episode{'s' if len(ordered) > 1 else ''} {', '.join(map(str, ordered[:MAX_LISTED_EPISODES]))}{suffix}"


def _is_non_latin(text: str) -> bool:
    is_latin = ["LATIN" in unicodedata.name(character, "") for character in text if character.isalpha()]
    return is_latin.count(False) > MAX_NON_LATIN_FRACTION * len(is_latin)


def _iter_dataset_notes(plan: ImportPlan) -> Iterator[str]:
    dataset = plan.dataset
    for key in dataset.missing_camera_keys:
        yield f"Camera {parse_camera_name(key)} is declared but has no files, so it is left out."
    for key in dataset.depth_keys:
        yield f"Camera {parse_camera_name(key)} holds depth maps, so it is left out."
    for actual, standard in ((dataset.state_column, STATE_COLUMN), (dataset.action_column, ACTION_COLUMN)):
        if actual not in (None, standard):
            yield f"The column {actual} is read as {standard}."
    if dataset.relocated_indices:
        yield f"Found in another table than the listed one: {_format_episodes(dataset.relocated_indices)}."


def _iter_mapping_notes(plan: ImportPlan) -> Iterator[str]:
    mapping = plan.mapping
    robot_type = plan.profile.robot_type
    family = get_robot_family(robot_type)
    if plan.robot_type not in (None, robot_type) and (not family or family != get_robot_family(plan.robot_type or "")):
        yield f"Its robot_type is {robot_type}, which is assumed to be this workspace's {plan.robot_type}."
    for key, source in plan.profile.cameras.items():
        target = next((camera for camera in mapping.spec.cameras if mapping.camera_keys[camera.name] == key), None)
        if target is None:
            yield f"Camera {source.name} is left out, since the robot has none like it."
        elif target != source:
            yield f"Camera {source.name} becomes {target.name}, at {target.width}x{target.height}."
    if mapping.frames_per_tick != 1:
        yield f"Its {plan.profile.rate_hz:g} Hz are resampled to {mapping.spec.rate_hz:g} Hz."
    if np.any(mapping.unit_scale != 1):
        yield "Its degrees are converted with this rig's calibration."
    if plan.robot_type and mapping.spec.kind in ("koch", "plugin"):
        yield "The dataset is assumed to have been recorded under this rig's calibration."


def iter_import_notes(plan: ImportPlan) -> Iterator[str]:
    """Yield a sentence for each assumption, conversion and omission of `plan`."""
    if plan.episodes:
        yield from _iter_dataset_notes(plan)
        yield from _iter_mapping_notes(plan)
    if sources := plan.outcome_sources - {"--label"}:
        yield f"Outcomes are read from {', '.join(sorted(sources))}."
    if indices := plan.dataset.discarded_indices:
        yield f"Marked as discarded in info.json, so left out: {_format_episodes(indices)}."
    for finding, template in _TEMPLATES.items():
        if plan.findings[finding]:
            yield template.format(episodes=_format_episodes(plan.findings[finding]))
    if unreadable := [episode for episode in plan.episodes if _is_non_latin(episode.instructions[0].text)]:
        yield (
            "Warning: the text encoder reads only English, and may not tell apart the sentences of "
            f"{_format_episodes(episode.entry.index for episode in unreadable)}. "
            "Translate them and import again with --replace, or pass --replace --instruction."
        )
    if plan.replaced_episodes:
        yield f"{len(plan.replaced_episodes)} episodes of earlier imports are replaced, and go to the trash directory."
