"""Deletes episodes to the workspace's trash, and restores them. The caller must hold the workspace lock."""

import re

from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace


def get_untrimmed_name(episode: str) -> str:
    """Return the name of the recording that `episode` was trimmed from, or `episode` if it is not trimmed."""
    return re.sub(r"\.trim[0-9]+\Z", "", episode)


def delete_episodes(workspace: Workspace, names: list[str]) -> None:
    """Move the episodes `names` to the trash. If one does not exist, none is moved."""
    for name in names:
        if not workspace.episodes.has_episode(name):
            raise EtudeError(f"There is no episode {name!r}; `etude episodes` lists them.")
        if (directory := workspace.trash.get_directory(name)).exists():
            raise EtudeError(f"{directory} exists already; move it away first.")
    for name in names:
        workspace.episodes.move_episode(name, workspace.trash)


def restore_episodes(workspace: Workspace, names: list[str]) -> list[str]:
    """Move the episodes `names` out of the trash, and return the episodes that they replace.

    A recording and its trimmed copies replace each other, so that the same frames never train twice.
    """
    for name in names:
        if not workspace.trash.has_episode(name):
            raise EtudeError(f"The trash has no episode {name!r}; `etude episodes --trash` lists them.")
        if (directory := workspace.episodes.get_directory(name)).exists():
            raise EtudeError(f"{directory} exists already; move it away first.")
    recordings = set(map(get_untrimmed_name, names))
    if len(recordings) < len(names):
        raise EtudeError("--restore names two copies of one recording; name one of them.")
    present_names = [summary.episode for summary in workspace.episodes.list_summaries()]
    replaced_names = [name for name in present_names if get_untrimmed_name(name) in recordings]
    delete_episodes(workspace, replaced_names)
    for name in names:
        workspace.trash.move_episode(name, workspace.episodes)
    return replaced_names
