"""The episodes that `etude score` reads. Those of a dataset or a video are staged in a temporary workspace."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from etude.datasets.dataset_profile import DatasetProfile
from etude.datasets.frame_sources import open_video
from etude.datasets.import_plan import resolve_instruction
from etude.datasets.importer import encode_frames, write_episode, write_journal
from etude.datasets.lerobot_reader import EpisodeRows, LeRobotReader
from etude.datasets.outcome_inference import infer_outcome
from etude.datasets.schema_mapping import make_identity_mapping
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeHeader, Outcome, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, RobotSpec
from etude_core.storage.episode_store import OTHER_ROBOTS_SERIES, EpisodeWriter, get_video_path
from etude_core.storage.huggingface_hub_io import resolve_path_or_download
from etude_core.storage.workspace import Workspace

MAX_SCORES_PER_EPISODE = 64  # each score uses 16 frames of its past, so more scores would only add time
SUCCESS_PROGRESS_THRESHOLD = 0.6  # the final progress from which an episode looks like a success


@dataclass(frozen=True)
class ScoreSource:
    """`iter_episodes` yields episode names. Each episode stays in the given workspace until the next is requested."""

    episode_count: int
    iter_episodes: Callable[[Workspace], Iterator[str]]


def get_label_warning(outcome: Outcome, progress: np.ndarray) -> str | None:
    """Return why a person should check an episode with `outcome` and `progress` [observed ticks], or None."""
    if progress[-1] >= SUCCESS_PROGRESS_THRESHOLD:
        return "labelled failure but looks finished" if outcome == "failure" else None
    return "labelled success but looks failed" if outcome == "success" else "looks failed"


@contextmanager
def create_temporary_workspace(workspace: Workspace) -> Iterator[Workspace]:
    """Yield a workspace with no episodes that links to the models and encoders of `workspace`.

    It does not lock `workspace`, so scoring can run during practice.
    """
    with tempfile.TemporaryDirectory(prefix="etude-score-") as directory:
        staging = Workspace(Path(directory))
        encoder_spec = workspace.get_encoder_spec()
        staging.pin_encoder_spec(encoder_spec)
        for path in workspace.root.iterdir():  # the models, and any files of a reward plugin
            if path.name not in ("cache", "episodes", "logs", "workspace.json", ".lock"):
                (staging.root / path.name).symlink_to(path)
        encoder_directory = encoder_spec.get_directory(staging.cache_directory)
        encoder_directory.mkdir(parents=True)
        for path in encoder_spec.get_directory(workspace.cache_directory).glob("*.*"):
            (encoder_directory / path.name).symlink_to(path)
        yield staging


def make_workspace_source(workspace: Workspace, instruction: Instruction | None) -> ScoreSource:
    """Return the workspace's episodes of the task of `instruction`, or of every task if it is None."""
    names = [
        summary.episode
        for summary in workspace.episodes.list_summaries()
        if summary.outcome != "discarded" and summary.step_count and summary.start.purpose != "reset"
        if instruction is None or instruction.task_digest == summary.start.instruction.task_digest
    ]
    if not names:
        raise EtudeError("The workspace has no episode of that task; name a dataset or a video to score.")
    return ScoreSource(len(names), lambda _: iter(names))


def make_dataset_source(dataset: LeRobotReader, instruction: Instruction | None) -> ScoreSource:
    """Return the episodes of `dataset`. `instruction` replaces their own unless it is None."""
    profile = DatasetProfile.from_dataset(dataset)
    mapping = make_identity_mapping(profile)

    def iter_episodes(staging: Workspace) -> Iterator[str]:
        for entry in dataset.entries:
            rows = dataset.read_rows(entry)
            directory = staging.episodes.root / f"episode-{entry.index:06}"
            start = StartCommand(
                instruction=resolve_instruction(entry, rows, instruction),
                purpose="demonstration",
                series=OTHER_ROBOTS_SERIES,
                max_steps=entry.frame_count,
            )
            spec = msgspec.structs.replace(mapping.spec, chunk_ticks=1 + entry.frame_count // MAX_SCORES_PER_EPISODE)
            outcome, _ = infer_outcome(entry.index, rows, profile.success_reward)
            write_episode(directory, dataset, entry, rows, replace(mapping, spec=spec), start, outcome)
            yield directory.name
            shutil.rmtree(directory)

    return ScoreSource(dataset.episode_count, iter_episodes)


def _iter_upright_frames(path: Path) -> Iterator[np.ndarray]:
    with open_video(path) as (container, stream):
        for frame in container.decode(stream):
            yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))


def make_video_source(path: Path, instruction: Instruction | None) -> ScoreSource:
    """Return the video `path` as one episode of up to `MAX_SCORES_PER_EPISODE` evenly spaced frames."""
    if instruction is None:
        raise EtudeError('A video needs the task in words, such as --instruction "put the cube in the bowl".')
    with open_video(path) as (container, stream):
        packet_count = sum(bool(packet.size) for packet in container.demux(stream))
        expected_count = max(2, stream.frames)
        rate_hz = float(stream.average_rate or 30)
        if packet_count < expected_count:
            raise EtudeError(f"{path} is truncated or not a video: it has {packet_count} of {expected_count} frames.")

    def iter_episodes(staging: Workspace) -> Iterator[str]:
        height, width, _ = next(_iter_upright_frames(path)).shape
        frame_count = sum(1 for _ in _iter_upright_frames(path))  # an edit list can hide some of the packets
        indices = np.unique(np.linspace(0, frame_count - 1, MAX_SCORES_PER_EPISODE).round().astype(int)).tolist()
        camera = CameraSpec("video", width, height)
        directory = staging.episodes.root / "video"
        spec = RobotSpec(
            kind="video",
            rate_hz=rate_hz * len(indices) / frame_count,
            cameras=(camera,),
            state_names=(),
            action_space=DeltaActionSpace(names=(), action_scale=()),
            chunk_ticks=1,
            lead_ticks=1,
        )
        header = EpisodeHeader(directory.name, robot="import", spec=spec, generation=0, scene_seed=None, start_time=0.0)
        writer = EpisodeWriter(directory, header, record_video=False)
        video_path = get_video_path(directory, camera.name)
        encode_frames(_iter_upright_frames(path), dict.fromkeys(indices, 1), video_path, camera, rate_hz)
        start = StartCommand(instruction, "demonstration", OTHER_ROBOTS_SERIES, max_steps=len(indices))
        no_values = np.zeros((len(indices), 0))
        write_journal(writer, spec, EpisodeRows(task="", states=no_values, actions=no_values), start, "unlabelled")
        yield directory.name

    return ScoreSource(1, iter_episodes)


def open_score_source(source: str | None, workspace: Workspace, instruction: Instruction | None) -> ScoreSource:
    """Open `source`: a video file, a dataset's directory or hub name, or None for the episodes of `workspace`."""
    if source is None:
        return make_workspace_source(workspace, instruction)
    path = resolve_path_or_download(source, "dataset")
    if path.is_file():
        return make_video_source(path, instruction)
    return make_dataset_source(LeRobotReader(path), instruction)
