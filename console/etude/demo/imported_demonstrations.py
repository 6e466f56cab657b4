"""Converts the episodes of `etude import` to demonstrations of a Gymnasium environment's robot."""

import time
from collections import Counter
from pathlib import Path

import numpy as np

from etude.datasets.importer import encode_frames, write_journal
from etude.datasets.lerobot_reader import EpisodeRows
from etude_core.errors import EtudeError
from etude_core.schema import action_box
from etude_core.schema.episode_records import EpisodeHeader, EpisodeSummary, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import DeltaActionSpace, RobotSpec
from etude_core.storage.atomic_io import read_json
from etude_core.storage.episode_store import NO_RIG_SERIES, Episode, EpisodeWriter, get_video_path
from etude_core.storage.workspace import Workspace


def list_imported_demonstrations(workspace: Workspace, instruction: Instruction) -> list[EpisodeSummary]:
    """Return the imported successes of `instruction`. A dataset of one task may word it differently."""
    summaries = [summary for summary in workspace.list_demonstrations() if summary.start.series == NO_RIG_SERIES]
    matches = [summary for summary in summaries if summary.start.instruction.task_digest == instruction.task_digest]
    texts = sorted({summary.start.instruction.text for summary in summaries})
    if not matches and len(texts) > 1:
        raise EtudeError(f"--instruction is {instruction.text!r}; expected one of the imported ones: {texts}.")
    return matches or summaries


def _match_cameras(imported_spec: RobotSpec, robot_spec: RobotSpec) -> dict[str, str]:
    """Return the imported camera's name by the robot's. Raise `EtudeError` if the two robots are incompatible."""
    imported_names = [camera.name for camera in imported_spec.cameras]
    robot_names = [camera.name for camera in robot_spec.cameras]
    imported_axis_count = len(imported_spec.action_space.names)
    robot_axis_count = len(robot_spec.action_space.names)
    is_single_camera = len(imported_names) == len(robot_names) == 1
    for name, imported_value, robot_value, is_compatible in (
        ("rate_hz", imported_spec.rate_hz, robot_spec.rate_hz, None),
        ("action size", imported_axis_count, robot_axis_count, None),
        ("state size", len(imported_spec.state_names), len(robot_spec.state_names), None),
        ("cameras", imported_names, robot_names, is_single_camera or set(robot_names) <= set(imported_names)),
    ):
        if not is_compatible and imported_value != robot_value:
            raise EtudeError(f"The imported dataset has {name} {imported_value}, but --env has {robot_value}.")
    return dict(zip(robot_names, imported_names if is_single_camera else robot_names, strict=True))


def _convert_episode(
    episode: Episode, directory: Path, robot_spec: RobotSpec, box: action_box.ActionBox, start: StartCommand
) -> EpisodeSummary:
    imported_spec = episode.header.spec
    camera_names = _match_cameras(imported_spec, robot_spec)
    actions = episode.sent_actions
    # A dataset that Etude exported from this environment already holds normalized movements.
    if isinstance(robot_spec.action_space, DeltaActionSpace) and imported_spec.kind != robot_spec.kind:
        actions = box.normalize_actions(actions).clip(-1, 1)
    header = EpisodeHeader(directory.name, "import", robot_spec, generation=0, scene_seed=None, start_time=time.time())
    writer = EpisodeWriter(directory, header, record_video=False)
    for camera in robot_spec.cameras:
        images = (image for _, image in episode.iter_images(camera_names[camera.name]))
        video_path = get_video_path(directory, camera.name)
        encode_frames(images, Counter(range(len(actions))), video_path, camera, robot_spec.rate_hz)
    states = np.array([tick.observed_state for tick in episode.ticks if tick.motion])
    return write_journal(writer, robot_spec, EpisodeRows(start.instruction.text, states, actions), start, "success")


def convert_demonstrations(
    workspace: Workspace, summaries: list[EpisodeSummary], robot_spec: RobotSpec, instruction: Instruction, series: str
) -> list[EpisodeSummary]:
    """Copy the imported episodes `summaries` into `series`, with the names, sizes and timing of `robot_spec`.

    The import could only infer those from the data. The workspace must be locked.
    """
    box_path = workspace.cache_directory / action_box.FILENAME
    box = read_json(box_path, action_box.ActionBox, action_box.FORMAT_VERSION)
    converted_summaries = []
    with workspace.episodes.open_import_batch() as (name_prefix, batch_directory):
        for index, summary in enumerate(summaries):
            episode = workspace.episodes.load(summary.episode)
            start = StartCommand(instruction, "demonstration", series, summary.step_count)
            directory = batch_directory / f"{name_prefix}{index:06}-converted"
            converted_summaries.append(_convert_episode(episode, directory, robot_spec, box, start))
    return converted_summaries
