"""Checks that each episode reached a host intact and was trained on exactly once."""

import contextlib
import filecmp

import numpy as np
from msgspec import Struct

from etude_core.config.training_config import SacConfig
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome
from etude_core.storage.safetensors_io import load_tensors
from etude_core.storage.workspace import Workspace
from etude_learner.data.trajectory import Trajectory


class CheckpointState(Struct):
    """The fields of a learner checkpoint's metadata that record what it has trained on."""

    episodes: list[str]
    updates: int


def read_checkpoint_state(host: Workspace, run: str) -> CheckpointState:
    """Return the state of the checkpoint of `run`, which is empty if there is none."""
    path = host.get_run_directory(run) / "checkpoint.safetensors"
    return load_tensors(path, CheckpointState)[1] if path.exists() else CheckpointState([], 0)


def count_decisions(workspace: Workspace, episode: str) -> int:
    """Return the number of decisions in `episode` that the learner can train on."""
    trajectory = Trajectory.from_episode(workspace.episodes.load(episode))
    return len(trajectory.durations) if trajectory else 0


def find_lost_episodes(robot: Workspace, host: Workspace, run: str, labels: dict[str, Outcome]) -> list[str]:
    """Return the episodes of `labels` that are corrupt, differ on the host, have another label or did not train."""
    trained_episodes = set(read_checkpoint_state(host, run).episodes)

    def is_intact(name: str) -> bool:
        with contextlib.suppress(EtudeError, OSError):
            original = robot.episodes.load(name)
            copy = host.episodes.load(name)
            list(original.iter_observations())  # raises if a video is incomplete
            is_identical = all(
                filecmp.cmp(file, copy.directory / file.name, shallow=False) for file in original.directory.iterdir()
            )
            is_trained = name in trained_episodes or not count_decisions(robot, name)
            return is_identical and original.summary.outcome == labels[name] and is_trained
        return False

    return [name for name in labels if not is_intact(name)]


def count_duplicated_episodes(host: Workspace, run: str) -> int:
    """Count repeats in the checkpoint's episode list, or updates in excess of the default update-to-data ratio."""
    state = read_checkpoint_state(host, run)
    decision_counts = [count_decisions(host, name) for name in set(state.episodes)]
    excess_decisions = state.updates / SacConfig().utd_ratio - sum(decision_counts)
    repeated_count = len(state.episodes) - len(decision_counts)
    return max(repeated_count, int(np.ceil(excess_decisions / max(decision_counts, default=1))))
