"""Per-episode arrays in the workspace's cache. A missing or outdated one is rebuilt from the episode."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from etude_core.encoders.runtime import Encoders
from etude_core.encoders.visual_grounding import ObjectLocalizer
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Tick
from etude_core.storage.episode_store import Episode
from etude_core.storage.safetensors_io import load_tensors, save_tensors

OBSERVATIONS_PER_BATCH = 8


class _Metadata(Struct):
    steps: list[int]


class EpisodeArrayCache(ABC):
    """Stores one array for each episode, with a row for each of some of its ticks."""

    def __init__(self, cache_directory: Path) -> None:
        self._directory = cache_directory

    @abstractmethod
    def _build_rows(self, episode: Episode, ticks: Sequence[Tick]) -> np.ndarray: ...

    def put(self, episode_name: str, steps: list[int], rows: np.ndarray) -> None:
        """Store `rows`, which belong to the ticks at `steps`."""
        save_tensors(self._directory / f"{episode_name}.safetensors", {"features": rows}, _Metadata(steps))

    def get(self, episode: Episode, ticks: Sequence[Tick] | None = None) -> np.ndarray:
        """Return the rows for `ticks`, by default the observed ticks of `episode`."""
        ticks = episode.observed_ticks if ticks is None else ticks
        name = episode.header.episode
        steps = [tick.step for tick in ticks]
        with contextlib.suppress(FileNotFoundError, EtudeError):
            tensors, metadata = load_tensors(self._directory / f"{name}.safetensors", _Metadata)
            if metadata.steps == steps:
                return tensors["features"]
        rows = self._build_rows(episode, ticks)
        self.put(name, steps, rows)
        return rows


class FeatureCache(EpisodeArrayCache):
    """The frozen image encoder's features, [tick, camera, dim]."""

    def __init__(self, encoders: Encoders) -> None:
        super().__init__(encoders.directory / "features")
        self.encoders = encoders
        self.localizer = ObjectLocalizer(encoders)

    def _build_rows(self, episode: Episode, ticks: Sequence[Tick]) -> np.ndarray:
        observations = (images.values() for _, images in episode.iter_observations(ticks))
        batches = itertools.batched(observations, OBSERVATIONS_PER_BATCH, strict=False)
        features = np.concatenate([self.encoders.encode_images([*itertools.chain(*batch)]) for batch in batches])
        return features.reshape(len(ticks), len(episode.header.spec.cameras), -1)
