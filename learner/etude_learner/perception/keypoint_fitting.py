"""Fits the keypoint encoder to the demonstrations, and fine-tunes it on a task's practice."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from etude_core.config.training_config import PerceptionConfig
from etude_learner.data.demonstrations import DemonstrationSet
from etude_learner.data.episode_loader import FeaturizedEpisode
from etude_learner.perception.keypoint_trainer import Video, load_backbone, train_detector
from etude_learner.perception.object_discovery import MAX_DISCOVERY_EPISODES
from etude_policy.models.keypoint_encoder import KeypointEncoder

MAX_FRAMES_PER_VIDEO = 100  # longer videos are subsampled
FIRST_FINE_TUNING_EPISODE = 8
MAX_FINE_TUNING_INTERVAL_EPISODES = 256
FINE_TUNING_DEMO_COUNT = 10
FINE_TUNING_EPISODE_COUNT = 12  # the latest
MIN_DEMOS_FOR_FINAL_DISCOVERY = 8  # with fewer, objects that overlap in most first frames can be missed
LAST_DISCOVERY_EPISODE = 16


def _load_video(task_index: int, episode: FeaturizedEpisode, is_tracked: bool = True) -> Video:
    frames = episode.load_inputs().visual
    return Video(task_index, frames[:: math.ceil(len(frames) / MAX_FRAMES_PER_VIDEO)].copy(), is_tracked)


def _detect_keypoints(encoder: KeypointEncoder, videos: Sequence[Video], task_index: int) -> list[np.ndarray]:
    return [encoder.detector.detect_keypoints(one.frames, task_index) for one in videos if one.task_index == task_index]


def fit_keypoint_encoder(
    encoder: KeypointEncoder, demonstrations: DemonstrationSet, frozen_axes: tuple[int, ...], config: PerceptionConfig
) -> Iterator[None]:
    """Train the detector and fit the normalization. Yield after each of the detector's updates."""
    if config.backbone:
        load_backbone(encoder.detector, config.backbone)
    tasks = list(demonstrations.episodes.values())
    videos = [_load_video(index, one) for index, task in enumerate(tasks) for one in task[-MAX_DISCOVERY_EPISODES:]]
    yield from train_detector(encoder.detector, videos, config)
    encoder.fit_keypoint_normalization([_detect_keypoints(encoder, videos, index) for index in range(len(tasks))])
    encoder.fit_proprio_normalization(*demonstrations.stack_proprio(), frozen_axes)
    encoder.task_text_features.copy_(encoder.text_pca(np.array([task[0].text_embedding for task in tasks])))


def is_fine_tuning_due(episode_count: int, config: PerceptionConfig) -> bool:
    """Return whether to fine-tune after that many practice episodes. The interval doubles, up to a maximum."""
    is_doubled = episode_count >= FIRST_FINE_TUNING_EPISODE and episode_count.bit_count() == 1
    return bool(config.online_updates) and (is_doubled or episode_count % MAX_FINE_TUNING_INTERVAL_EPISODES == 0)


def fine_tune_keypoint_encoder(
    encoder: KeypointEncoder,
    demonstrations: Sequence[FeaturizedEpisode],
    episodes: Sequence[FeaturizedEpisode],
    episode_count: int,
    config: PerceptionConfig,
) -> None:
    """Continue the detector's self-training on one task's `demonstrations` and its latest practice `episodes`.

    Points are not tracked through practice episodes. In those, objects are often hidden or dropped, a track then jumps
    to a similar part of the arm, and training on it makes the error permanent.
    """
    task_index = encoder.get_task_index(episodes[-1].instruction.task_digest, episodes[-1].text_embedding)
    videos = [_load_video(task_index, one) for one in demonstrations[-FINE_TUNING_DEMO_COUNT:]]
    videos += [_load_video(task_index, one, is_tracked=False) for one in episodes]
    is_early = len(demonstrations) < MIN_DEMOS_FOR_FINAL_DISCOVERY and episode_count <= LAST_DISCOVERY_EPISODE
    allow_discovery = is_early or not encoder.detector.is_active[task_index].any()
    for _ in train_detector(encoder.detector, videos, config, is_fine_tuning=True, allow_discovery=allow_discovery):
        pass
    encoder.fit_keypoint_mean(task_index, _detect_keypoints(encoder, videos, task_index))
