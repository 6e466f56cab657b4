"""Aligns a stored episode's frames with its actions."""

from collections.abc import Iterator

import numpy as np

from etude_core.errors import EtudeError
from etude_core.storage.episode_store import Episode


def iter_action_frames(episode: Episode, camera: str) -> Iterator[np.ndarray]:
    """Yield the latest frame of `camera` at each action, as RGB uint8 [height, width, 3].

    A simulator renders fewer frames than it takes actions, so its frames repeat.
    """
    frames = episode.iter_images(camera)
    upcoming = next(frames, None)
    latest = upcoming
    for tick in episode.ticks:
        if upcoming and upcoming[0] is tick:
            latest = upcoming
            upcoming = next(frames, None)
        if latest is None:
            raise EtudeError(f"Episode {episode.header.episode} has no frame from {camera}; label it discarded.")
        if tick.motion:
            yield latest[1]
