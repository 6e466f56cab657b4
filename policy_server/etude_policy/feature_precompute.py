"""Fills the feature cache for many stored episodes, optionally on a Ray cluster."""

import functools
import itertools
from collections.abc import Iterator

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.parallel_map import map_in_parallel
from etude_core.storage.workspace import Workspace

EPISODES_PER_TASK = 4


@functools.cache
def _get_feature_cache(workspace: Workspace, device: str) -> FeatureCache:
    return FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, device))


def _encode_episodes(workspace: Workspace, device: str, episode_names: tuple[str, ...]) -> None:
    for episode in map(workspace.episodes.load, episode_names):
        if episode.observed_ticks:
            _get_feature_cache(workspace, device).get(episode)


def precompute_features(
    workspace: Workspace, episode_names: list[str], device: str, ray_address: str | None
) -> Iterator[int]:
    """Cache each episode's features, yielding the number of completed episodes. Ray workers use their CPUs."""
    encode_batch = functools.partial(_encode_episodes, workspace, "cpu" if ray_address else device)
    for batch_count, _ in enumerate(
        map_in_parallel(encode_batch, itertools.batched(episode_names, EPISODES_PER_TASK, strict=False), ray_address), 1
    ):
        yield min(len(episode_names), batch_count * EPISODES_PER_TASK)
