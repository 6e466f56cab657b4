"""Stores which episodes of an export a policy drove. In `intervention`, they look like teleoperated ones."""

from pathlib import Path

from msgspec import Struct

from etude_core.storage.atomic_io import read_json, write_json

POLICY_EPISODES_FILE = "meta/etude_episodes.json"
FORMAT_VERSION = 1


class _PolicyEpisodesFile(Struct):
    policy_episode_indices: list[int]


def write_policy_episode_indices(root: Path, indices: list[int]) -> None:
    """Write the `indices` of the episodes of the dataset `root` that were not teleoperated."""
    write_json(root / POLICY_EPISODES_FILE, _PolicyEpisodesFile(indices), FORMAT_VERSION)


def read_policy_episode_indices(root: Path) -> set[int]:
    """Return what `write_policy_episode_indices` wrote, or an empty set if the file is absent."""
    if not (path := root / POLICY_EPISODES_FILE).exists():
        return set()
    return set(read_json(path, _PolicyEpisodesFile, FORMAT_VERSION).policy_episode_indices)
