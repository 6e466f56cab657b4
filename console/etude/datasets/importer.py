"""Writes a dataset's episodes as a workspace's demonstrations."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np

from etude.datasets.frame_sources import FrameSource
from etude.datasets.import_history import ImportRecord, move_to_trash, write_import_record
from etude.datasets.import_plan import ImportOptions, ImportPlan
from etude.datasets.lerobot_reader import EpisodeEntry, EpisodeRows, LeRobotReader
from etude.datasets.schema_mapping import (
    SchemaMapping,
)
from etude.datasets.video_output import open_video_writer
from etude.training.names import SeriesName
from etude_core.schema.episode_records import (
    ControllerInputs,
    EpisodeHeader,
    EpisodeSummary,
    MotionRecord,
    Outcome,
    StartCommand,
    Tick,
)
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, PositionActionSpace, RobotSpec
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.episode_store import NO_RIG_SERIES, OTHER_ROBOTS_SERIES, EpisodeWriter, get_video_path
from etude_core.storage.workspace import Workspace


def encode_frames(
    frames: Iterator[np.ndarray], repeat_counts: Mapping[int, int], path: Path, camera: CameraSpec, rate_hz: float
) -> None:
    """Write the RGB uint8 `frames` to the video `path` at the size of `camera`, each `repeat_counts[index]` times."""
    size = (camera.width + camera.width % 2, camera.height + camera.height % 2)  # H.264 requires even sizes
    with open_video_writer(path, size, rate_hz) as video:
        for index, image in enumerate(frames):
            for _ in range(repeat_counts.get(index, 0)):
                video.add_frame(cv2.resize(image, size, interpolation=cv2.INTER_AREA), 0)


def _store_video(source: FrameSource, frame_count: int, mapping: SchemaMapping, camera: CameraSpec, path: Path) -> None:
    """Copy the frames if their size and rate are the robot's and the source allows it. Otherwise re-encode them."""
    is_unchanged = mapping.frames_per_tick == 1 and next(source.iter_frames()).shape[:2] == (
        camera.height,
        camera.width,
    )
    if not (is_unchanged and source.copy_video(path)):
        repeat_counts = Counter(np.rint(mapping.compute_frame_indices(frame_count)).astype(int).tolist())
        encode_frames(source.iter_frames(), repeat_counts, path, camera, mapping.spec.rate_hz)


def write_journal(
    writer: EpisodeWriter,
    spec: RobotSpec,
    rows: EpisodeRows,
    start: StartCommand,
    outcome: Outcome,
    image_instruction: Instruction | None = None,
) -> EpisodeSummary:
    """Write one tick for each of `rows`, and finalize the episode. The last row is also its final observation.

    If `rows.is_intervention` is None, all actions are the operator's.
    """
    step_count = len(rows.states)
    is_operator = rows.is_intervention
    if is_operator is None:
        is_operator = np.ones(step_count, bool)
    for step, (state, action) in enumerate(zip(rows.states.tolist(), rows.actions.tolist(), strict=True)):
        time_s = step / spec.rate_hz
        tick = Tick(
            inputs=ControllerInputs(time=time_s, state=tuple(state), state_time=time_s),
            mode="operator" if is_operator[step] else "running",
            step=step,
            motion=MotionRecord("operator" if is_operator[step] else "policy", tuple(action), tuple(action)),
            observed=step % spec.chunk_ticks == 0 or step == step_count - 1,
            frame_times={camera.name: time_s for camera in spec.cameras},
        )
        writer.add_tick(tick, {})
    summary = EpisodeSummary(
        episode=writer.directory.name,
        start=start,
        scene_seed=None,
        outcome=outcome,
        termination_reason="label",
        step_count=step_count,
        duration_s=step_count / spec.rate_hz,
        operator_steps=int(is_operator.sum()),
        image_instruction=image_instruction,
    )
    writer.finalize_episode(summary)
    return summary


def write_episode(
    directory: Path,
    dataset: LeRobotReader,
    entry: EpisodeEntry,
    rows: EpisodeRows,
    mapping: SchemaMapping,
    start: StartCommand,
    outcome: Outcome,
    image_instruction: Instruction | None = None,
) -> EpisodeSummary:
    """Convert a dataset's episode with `mapping`, and write its videos, journal and summary in `directory`."""
    header = EpisodeHeader(
        episode=directory.name, robot="import", spec=mapping.spec, generation=0, scene_seed=None, start_time=time.time()
    )
    writer = EpisodeWriter(directory, header, record_video=False)
    for camera in mapping.spec.cameras:
        source = dataset.open_frame_source(entry, rows, mapping.camera_keys[camera.name])
        _store_video(source, entry.frame_count, mapping, camera, get_video_path(directory, camera.name))
    return write_journal(writer, mapping.spec, mapping.convert_rows(rows), start, outcome, image_instruction)


class DatasetImporter:
    """Imports one dataset. The constructor makes `plan`, which validates the dataset and writes nothing.

    `home_pose` is set by `import_episodes` if the rig had none.
    """

    def __init__(self, workspace: Workspace, dataset: LeRobotReader, options: ImportOptions) -> None:
        self._workspace = workspace
        self.plan = ImportPlan(workspace, dataset, options)
        self.home_pose: JointPose | None = None

    def _choose_missing_home_pose(self, first_actions: list[np.ndarray]) -> JointPose | None:
        """Return the one of `first_actions` that is nearest to their median, if the rig has no home pose.

        A policy must start where its demonstrations did, and a rig with no leader cannot be taught a pose.
        """
        space = self.plan.mapping.spec.action_space
        if not self._workspace.rig_config_path.exists() or self.plan.options.reward_only or not first_actions:
            return None
        if not isinstance(space, PositionActionSpace) or self._workspace.calibration_store.read_pose(
            "home", space.names
        ):
            return None
        actions = np.array(first_actions)
        pose = actions[np.abs(actions - np.median(actions, 0)).sum(1).argmin()]
        return JointPose(dict(zip(space.names, pose.tolist(), strict=True)))

    def _select_series(self, instruction: Instruction) -> str:
        if self.plan.options.reward_only:
            return OTHER_ROBOTS_SERIES
        if not self._workspace.rig_config_path.exists():
            return NO_RIG_SERIES
        return str(SeriesName("demonstrations", instruction.task_digest))

    def import_episodes(self) -> Iterator[int]:
        """Write the planned episodes, and yield the count written after each. The workspace must be locked.

        They appear in the workspace together, once the iterator is exhausted. Replaced episodes are trashed after that.
        """
        workspace = self._workspace
        plan = self.plan
        if not plan.episodes:
            return
        first_actions = []
        with workspace.episodes.open_import_batch() as (prefix, batch_directory):
            for written_count, episode in enumerate(plan.episodes, 1):
                entry = episode.entry
                rows = plan.read_rows(episode)
                instruction, *image_instructions = episode.instructions
                write_episode(
                    directory=batch_directory / f"{prefix}{entry.index:06}-{episode.fingerprint}",
                    dataset=plan.dataset,
                    entry=entry,
                    rows=rows,
                    mapping=plan.mapping,
                    start=StartCommand(
                        instruction, "demonstration", self._select_series(instruction), entry.frame_count
                    ),
                    outcome=episode.outcome,
                    image_instruction=next(iter(image_instructions), None),
                )
                first_actions.append(plan.mapping.convert_rows(rows).actions[0].copy())
                yield written_count
            self.home_pose = self._choose_missing_home_pose(first_actions)
            record = ImportRecord(
                batch=prefix.removesuffix("."),
                source=plan.source,
                replaced_episodes=list(plan.replaced_episodes),
                home_pose=self.home_pose,
                previous_home_pose=workspace.calibration_store.read("home", JointPose) if self.home_pose else None,
            )
            write_import_record(workspace, record)
        move_to_trash(workspace, record.replaced_episodes)
        if self.home_pose:
            workspace.calibration_store.write("home", self.home_pose)
