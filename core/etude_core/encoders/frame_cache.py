"""The one path from a camera frame to the keypoint detector's input, in training and in serving."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from etude_core.config.training_config import CropBox
from etude_core.encoders.feature_cache import EpisodeArrayCache
from etude_core.schema.episode_records import Tick
from etude_core.storage.episode_store import Episode
from etude_core.transport.frame_compression import resize_to_square


def preprocess_frames(images: Mapping[str, np.ndarray], size_px: int, crops: Mapping[str, CropBox]) -> np.ndarray:
    """Crop and resize RGB `images`, which are given by camera name, to uint8 [camera, size_px, size_px, 3]."""
    frames = []
    for camera, image in images.items():
        height, width = image.shape[:2]
        left, top, right, bottom = (np.multiply(crops.get(camera.lower(), (0, 0, 1, 1)), (width, height) * 2)).astype(
            int
        )
        frames.append(resize_to_square(image[top:bottom, left:right], size_px))
    return np.stack(frames)


class FrameCache(EpisodeArrayCache):
    """Preprocessed frames [tick, camera, size, size, 3]. The policy server stores the very frames that it acted on."""

    def __init__(self, cache_directory: Path, size_px: int, crops: dict[str, CropBox]) -> None:
        key = hashlib.sha256(msgspec.json.encode(crops, order="sorted")).hexdigest()[:12]
        super().__init__(cache_directory / "frames" / f"{size_px}px-{key}")
        self._size_px = size_px
        self._crops = crops

    def _build_rows(self, episode: Episode, ticks: Sequence[Tick]) -> np.ndarray:
        observations = episode.iter_observations(ticks)
        return np.stack([preprocess_frames(images, self._size_px, self._crops) for _, images in observations])
