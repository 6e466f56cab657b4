"""Records what each import changed, in the workspace's `imports/` directory, and undoes it."""

import re
from pathlib import Path

from msgspec import Struct

from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import NAME_PATTERN
from etude_core.storage.atomic_io import read_json, write_json
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.workspace import Workspace

FORMAT_VERSION = 1
HISTORY_DIRECTORY = "imports"


class ImportRecord(Struct, frozen=True):
    """The changes of one import."""

    batch: str  # the name of its episodes' parent directory
    source: str  # the dataset's absolute path or hub name
    replaced_episodes: list[str]  # moved to the trash
    home_pose: JointPose | None = None  # if the import set it
    previous_home_pose: JointPose | None = None


def get_import_batch(episode: str) -> str | None:
    """Return the batch of the imported `episode`, or None for a recorded one."""
    batch = episode.partition(".")[0]
    return batch if batch.endswith("-import") else None


def move_to_trash(workspace: Workspace, episodes: list[str]) -> None:
    """Move `episodes` to the trash. The workspace must be locked."""
    for episode in episodes:
        workspace.episodes.move_episode(episode, workspace.trash)


def _get_record_path(workspace: Workspace, batch: str) -> Path:
    return workspace.root / HISTORY_DIRECTORY / f"{batch}.json"


def write_import_record(workspace: Workspace, record: ImportRecord) -> None:
    """Store `record`. Write it before the batch is committed: one whose batch is absent is ignored."""
    write_json(_get_record_path(workspace, record.batch), record, FORMAT_VERSION)


def find_latest_import(workspace: Workspace, source: str | None) -> ImportRecord:
    """Return the latest import of `source`, or of any dataset if it is None. Raise `EtudeError` if there is none."""
    for path in sorted((workspace.root / HISTORY_DIRECTORY).glob("[0-9]*-import.json"), reverse=True):
        if (workspace.episodes.root / path.stem).is_dir():
            record = read_json(path, ImportRecord, FORMAT_VERSION)
            if record.batch == path.stem and source in (None, record.source):
                return record
    raise EtudeError(f"{workspace.root} has no import{f' of {source}' if source else ''} to undo.")


def list_batch_episodes(workspace: Workspace, record: ImportRecord) -> list[str]:
    """Return the names of the episodes of `record` that are still in the workspace."""
    directories = (workspace.episodes.root / record.batch).glob(f"{record.batch}.*/")
    return sorted(path.name for path in directories if re.match(NAME_PATTERN, path.name))  # excludes "NAME copy"


def undo_import(workspace: Workspace, record: ImportRecord) -> tuple[int, bool]:
    """Trash the episodes of `record`, and restore those that it replaced. The workspace must be locked.

    Return the restored count, and whether the home pose was reverted. A pose that has changed since is kept.
    """
    restored_names = [
        name
        for name in record.replaced_episodes
        if workspace.trash.has_episode(name) and not workspace.episodes.get_directory(name).exists()
    ]
    for name in restored_names:
        workspace.trash.move_episode(name, workspace.episodes)
    move_to_trash(workspace, list_batch_episodes(workspace, record))
    store = workspace.calibration_store
    reverts_home_pose = record.home_pose is not None and store.read("home", JointPose) == record.home_pose
    if reverts_home_pose and record.previous_home_pose:
        store.write("home", record.previous_home_pose)
    elif reverts_home_pose:
        store.delete("home")
    _get_record_path(workspace, record.batch).unlink()
    return len(restored_names), reverts_home_pose
