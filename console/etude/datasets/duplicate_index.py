"""Finds the episodes of a workspace that a dataset's episode duplicates."""

import contextlib
import hashlib
from collections import defaultdict

import numpy as np

from etude.datasets.frame_sources import FrameSource
from etude.datasets.lerobot_reader import EpisodeRows
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.episode_store import EpisodeStore


def _stack_values(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.hstack([states, actions]).astype(np.float32)


def has_varying_values(rows: EpisodeRows) -> bool:
    """Return whether any state or action changes, so that the values identify the episode."""
    return bool(np.ptp(_stack_values(rows.states, rows.actions), axis=0).any())


def compute_fingerprint(episode_index: int, rows: EpisodeRows, frames: FrameSource) -> str:
    """Hash an episode, equally in a dataset that has moved, gained or lost episodes, or changed its version.

    The hash ends the names of imported episodes, so it must not change.
    """
    suffix = b"" if has_varying_values(rows) else next(frames.iter_frames()).tobytes() + str(episode_index).encode()
    first_sentence = "".join(rows.sentences[:1])
    content = _stack_values(rows.states, rows.actions).tobytes() + first_sentence.encode() + suffix
    return hashlib.sha256(content).hexdigest()[:16]


def _hash_values(states: np.ndarray, actions: np.ndarray) -> bytes:
    return hashlib.sha256((_stack_values(states, actions) + 0).tobytes()).digest()  # adding 0 turns -0.0 into 0.0


class DuplicateIndex:
    """Looks up the episodes of `store`. A journal is read at most once, and only if its step count is looked up."""

    def __init__(self, store: EpisodeStore) -> None:
        self._store = store
        self._by_fingerprint: dict[str, list[EpisodeSummary]] = defaultdict(list)
        self._unread_by_step_count: dict[int, list[EpisodeSummary]] = defaultdict(list)
        self._by_values: dict[bytes, list[EpisodeSummary]] = defaultdict(list)
        for summary in store.list_summaries():
            fingerprint = summary.episode.rpartition("-")[2].partition(".")[0]  # without any suffix of an edited copy
            self._by_fingerprint[fingerprint].append(summary)
            self._unread_by_step_count[summary.step_count].append(summary)

    def find_by_fingerprint(self, fingerprint: str) -> list[EpisodeSummary]:
        """Return the episodes that were imported with `fingerprint`."""
        return self._by_fingerprint.get(fingerprint, [])

    def find_by_values(self, rows: EpisodeRows) -> list[EpisodeSummary]:
        """Return the recorded or imported episodes whose states and actions equal those of `rows` as float32."""
        for summary in self._unread_by_step_count.pop(len(rows.states), []):
            with contextlib.suppress(EtudeError, OSError, ValueError):  # an unreadable episode blocks no import
                episode = self._store.load(summary.episode)
                states = np.array([tick.inputs.state for tick in episode.ticks if tick.motion])
                self._by_values[_hash_values(states, episode.sent_actions)].append(summary)
        return self._by_values.get(_hash_values(rows.states, rows.actions), [])
