"""Draws the points that a policy locates on frames of its demonstrations."""

import itertools
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch

from etude_core.vision.thumbnails import extract_thumbnails
from etude_learner.data.episode_loader import FeaturizedEpisode
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.policy import Policy

PANEL_SIZE_PX = 224
COLUMN_COUNT = 6
MAX_EPISODES = 2
RADIUS_RANGE_PX = (4, 14)
COLORS = ((255, 230, 0), (0, 255, 120), (255, 80, 255), (0, 220, 255), (255, 255, 255), (255, 140, 0))


def _compute_sensitivities(policy: Policy, episode: FeaturizedEpisode, shape: tuple[int, ...]) -> np.ndarray:
    """Return how much the action depends on each keypoint's position, [observation, camera, keypoint] in [0, 1]."""
    encoder = policy.observation_encoder
    observations = next(episode.make_replay_episodes(encoder)).encode_observations(encoder).requires_grad_()
    # The velocity of a residual actor has no gradient through its base, so the flow head is differentiated directly.
    actions = (policy.flow.compute_velocity if policy.flow else policy.actor.select_action)(observations)
    gradients = [torch.autograd.grad(axis.sum(), observations, retain_graph=True)[0] for axis in actions.T]
    norms = (
        torch.stack(gradients)[..., encoder.layout.visual].unflatten(-1, shape)[..., :2].square().sum((0, -1)).sqrt()
    )
    return (norms / (norms.max() + 1e-9)).cpu().numpy()


def _locate_points(policy: Policy, episode: FeaturizedEpisode) -> tuple[np.ndarray, np.ndarray]:
    """Return frames [observation, camera, size, size, 3], and their points' x, y, visibility and sensitivity."""
    inputs = episode.load_inputs()
    visual = inputs.visual[episode.views[0].rows]
    if isinstance(encoder := policy.observation_encoder, KeypointEncoder):
        keypoints = encoder.detector.detect_keypoints(visual, encoder.register_scene(inputs).task_index)
        sensitivities = _compute_sensitivities(policy, episode, keypoints.shape[1:])
        return visual, np.concatenate([keypoints, sensitivities[..., None]], -1)
    positions = np.zeros((0, visual.shape[1], 2)) if inputs.object_positions is None else inputs.object_positions
    points = np.pad(2 * positions.swapaxes(0, 1), [(0, 0), (0, 0), (0, 2)], constant_values=1)
    return extract_thumbnails(visual).astype(np.uint8), np.broadcast_to(points, (len(visual), *points.shape))


def _draw_panel(frame: np.ndarray, points: np.ndarray) -> np.ndarray:
    panel = cv2.resize(frame, (PANEL_SIZE_PX, PANEL_SIZE_PX), interpolation=cv2.INTER_CUBIC)
    for (*position, visibility, sensitivity), color in zip(points, itertools.cycle(COLORS)):
        if visibility > 0.5:
            center = ((np.array(position) + 1) * PANEL_SIZE_PX / 2).astype(int).tolist()
            radius = round(np.interp(sensitivity, (0, 1), RADIUS_RANGE_PX))
            cv2.circle(panel, center, radius, color, 2, cv2.LINE_AA)
    return panel


def _draw_rows(policy: Policy, episode: FeaturizedEpisode) -> Iterator[np.ndarray]:
    frames, points = _locate_points(policy, episode)
    indices = np.linspace(0, len(frames) - 1, COLUMN_COUNT).round().astype(int)
    for camera_index in range(frames.shape[1]):
        yield np.hstack([_draw_panel(frames[index, camera_index], points[index, camera_index]) for index in indices])


def draw_attention(policy: Policy, episodes: Sequence[FeaturizedEpisode]) -> bytes:
    """Return a PNG file with a row of frames for each camera of the first and the last of `episodes`.

    A circle marks each visible point. Its radius grows with the sensitivity of the action to that point.
    """
    indices = np.unique(np.linspace(0, len(episodes) - 1, MAX_EPISODES).astype(int))
    image = np.vstack([row for index in indices for row in _draw_rows(policy, episodes[index])])
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
