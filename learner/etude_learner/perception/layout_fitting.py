"""Fits the layout encoder to the demonstrations, and adapts it to a task's practice."""

from collections.abc import Sequence

import numpy as np
import torch

from etude_core.vision import thumbnails
from etude_learner.data.demonstrations import DemonstrationSet
from etude_learner.data.episode_loader import FeaturizedEpisode
from etude_learner.data.online_replay import OnlineReplay, compute_last_refit_count
from etude_learner.perception.pose_offset_regression import (
    DemoSample,
    fit_pose_offset_from_shifts,
    fit_pose_offset_from_successes,
)
from etude_policy.models.layout_encoder import LayoutEncoder

MIN_LAYOUT_PCA_EPISODES = 12
MAX_POSE_OFFSET_SUCCESSES = 100  # the latest


def _select_reference_features(episodes: Sequence[FeaturizedEpisode]) -> np.ndarray:
    """Return the first features [camera, dim] of the episode whose layout is nearest to the mean."""
    first_features = np.array([episode.load_inputs().visual[0] for episode in episodes])
    layouts = thumbnails.pool_thumbnails(thumbnails.extract_thumbnails(first_features)).reshape(len(episodes), -1)
    return first_features[np.square(layouts - layouts.mean(0)).sum(1).argmin()]


def _make_demo_sample(episode: FeaturizedEpisode, max_chunk_displacement: np.ndarray) -> DemoSample:
    poses = episode.views[0].trajectory.poses / np.where(max_chunk_displacement > 0, max_chunk_displacement, np.inf)
    if episode.object_positions is None:
        return thumbnails.extract_thumbnails(episode.load_inputs().visual[0]), poses
    return episode.object_positions[-1], poses


def fit_layout_encoder(encoder: LayoutEncoder, demonstrations: DemonstrationSet) -> None:
    """Fit the reference frames, the pose offset, the principal components and the normalization."""
    displacement = demonstrations.robot.max_chunk_displacement
    for task_digest, episodes in demonstrations.episodes.items():
        encoder.set_reference_frame(task_digest, _select_reference_features(episodes))
    samples = [[_make_demo_sample(one, displacement) for one in task] for task in demonstrations.episodes.values()]
    matrix, task_is_rigid = fit_pose_offset_from_shifts(samples)
    encoder.pose_offset_matrix[: len(matrix)] = torch.tensor(matrix * displacement)
    encoder.task_is_rigid.copy_(torch.tensor(task_is_rigid))

    scenes = []
    episode_changes = []
    for episode in demonstrations.all_episodes:
        inputs = episode.load_inputs()
        scenes.append(encoder.register_scene(inputs))
        pooled = thumbnails.compute_pooled_features(inputs.visual[episode.views[0].rows], inputs.object_positions)
        episode_changes.append(pooled - pooled[0])
    changes = np.concatenate(episode_changes)
    thumbnail_changes = changes[..., -thumbnails.POOLED_THUMBNAIL_DIM :].reshape(len(changes), -1)
    encoder.demo_layout_pca.fit(np.array([scene.difference for scene in scenes]))
    encoder.change_pca.fit(changes.reshape(len(changes), -1))
    encoder.scene_pca.fit(np.array([scene.reference for scene in scenes]), thumbnail_changes)
    encoder.fit_proprio_normalization(*demonstrations.stack_proprio())


def adapt_layout_encoder(encoder: LayoutEncoder, replay: OnlineReplay) -> None:
    """Refit what is due after the latest episode of `replay`. Call it once for each episode, also after a resume."""
    episodes = [*replay.demonstrations, *replay.episodes]
    if replay.episode_count == compute_last_refit_count(max(1, MIN_LAYOUT_PCA_EPISODES - len(replay.demonstrations))):
        encoder.task_layout_pca.fit(np.array([episode.scene.difference for episode in episodes if episode.scene]))
    successes = [episode for episode in episodes if episode.trajectory.success][-MAX_POSE_OFFSET_SUCCESSES:]
    if successes and replay.episode_count == compute_last_refit_count(replay.episode_count):
        matrix = fit_pose_offset_from_successes(
            pose_offset_matrix=encoder.pose_offset_matrix.cpu().numpy(),
            scenes=[episode.scene for episode in successes if episode.scene],
            final_poses=np.array([episode.trajectory.poses[-1] for episode in successes]),
            max_chunk_displacement=encoder.max_chunk_displacement.cpu().numpy(),
        )
        encoder.pose_offset_matrix.copy_(torch.tensor(matrix))
