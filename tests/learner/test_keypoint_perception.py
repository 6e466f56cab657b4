"""Object discovery, augmentation, tracking and the detector's self-training, on synthetic scenes."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from etude_core.config.training_config import PerceptionConfig
from etude_core.storage.video import VideoWriter, read_video
from etude_learner.perception.augmentation import add_occluders, jitter_colors, sample_crops
from etude_learner.perception.keypoint_trainer import compute_heatmap_loss
from etude_learner.perception.object_discovery import discover_objects
from etude_learner.perception.tracking import label_static_points, track_points
from etude_policy.models.keypoint_detector import get_cell_centers, locate_peaks
from tests.support.reaching_task import SIZE_PX, SQUARE_RADIUS_PX, Scene, sample_scene

PIXELS_PER_UNIT = SIZE_PX / 2
CELL_COUNT = 14
CPU = torch.device("cpu")


def discover_in_scenes(scenes, known=None, count=5):
    frames = np.array([scene.render_frame() for scene in scenes])
    return discover_objects(frames, frames, np.zeros((len(scenes), 0, 2)) if known is None else known, count)


def match_squares(points, scenes):
    """Return the square that each of `points` [episode, point, 2] is on, and assert that it stays at one spot on it."""
    positions = np.array([scene.positions for scene in scenes])
    offsets_px = PIXELS_PER_UNIT * (points[:, :, None] - positions[:, None])
    square_indices = abs(offsets_px).mean((0, 3)).argmin(1)
    offsets_px = offsets_px[:, np.arange(len(square_indices)), square_indices]
    assert abs(offsets_px).max() < SQUARE_RADIUS_PX
    assert abs(offsets_px - offsets_px.mean(0)).max() < 1
    return square_indices.tolist()


@pytest.mark.parametrize("square_count", [1, 2, 3])
def test_discovery_finds_each_independently_moving_object(square_count):
    scenes = [sample_scene(seed, square_count) for seed in range(8)]
    points = discover_in_scenes(scenes)
    square_indices = match_squares(points, scenes)
    assert sorted(square_indices) == list(range(square_count))
    expected = np.array([scene.positions[square_indices] for scene in scenes])
    assert PIXELS_PER_UNIT * abs(points - expected).max() < 2


@pytest.mark.parametrize("is_relit", [False, True])
def test_discovery_finds_nothing_in_a_static_scene(is_relit):
    positions = sample_scene(0).positions
    scenes = [Scene(positions, sample_scene(seed * is_relit).light) for seed in range(8)]
    assert discover_in_scenes(scenes).shape == (8, 0, 2)


def test_discovery_skips_known_objects_and_needs_three_episodes():
    scenes = [sample_scene(seed) for seed in range(6)]
    known = np.array([scene.positions[:1] for scene in scenes])
    assert match_squares(discover_in_scenes(scenes, known), scenes) == [1]
    assert discover_in_scenes(scenes[:2]).shape == (2, 0, 2)


@pytest.mark.parametrize("moved_index", [0, 1])
def test_discovery_prefers_the_object_that_the_task_moves(moved_index):
    scenes = [sample_scene(seed) for seed in range(6)]
    last_scenes = [Scene(scene.positions.copy(), scene.light) for scene in scenes]
    for scene in last_scenes:
        scene.positions[moved_index] = (0.85, 0.85)
    first_frames, last_frames = (np.array([one.render_frame() for one in group]) for group in (scenes, last_scenes))
    points = discover_objects(first_frames, last_frames, np.zeros((6, 0, 2)), 1)
    assert match_squares(points, scenes) == [moved_index]


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.floats(-0.7, 0.7), st.floats(-0.7, 0.7), st.floats(0, 3.15), st.floats(0, 1))
def test_crops_move_labels_with_the_pixels(seed, x, y, rotation_rad, zoom):
    """The first two channels hold each pixel's own coordinates, so a crop at its label must show the original label."""
    torch.manual_seed(seed)
    coordinates = get_cell_centers(56, CPU).T.reshape(2, 56, 56)
    images = torch.cat([coordinates, torch.ones(1, 56, 56)]).expand(32, -1, -1, -1)
    labels = torch.tensor([[x, y], [math.nan, math.nan]]).expand(32, -1, -1)
    config = PerceptionConfig(rotation_jitter_rad=rotation_rad, zoom_jitter=zoom)
    crops, crop_labels = sample_crops(images, labels, 40, config)
    is_inside = crop_labels[:, 0].abs().amax(1) < 0.95
    values = torch.nn.functional.grid_sample(crops, crop_labels[:, None, :1], align_corners=False)[:, :2, 0, 0]
    assert is_inside.sum() >= 8
    torch.testing.assert_close(values[is_inside], labels[is_inside, 0], rtol=0, atol=1e-3)
    assert crop_labels[:, 1].isnan().all()


def test_occluders_remove_only_the_labels_that_they_cover():
    torch.manual_seed(0)
    images = torch.rand(200, 3, 40, 40)
    pixel_index = 20 * 40 + 25
    labels = torch.stack([get_cell_centers(40, CPU)[pixel_index], torch.full((2,), math.nan)]).expand(200, -1, -1)
    occluded, occluded_labels = add_occluders(images, labels)
    is_covered = (occluded != images).flatten(2)[..., pixel_index].any(1)
    is_removed = occluded_labels[:, 0].abs().amax(1) > 1
    assert is_removed.any()
    assert is_covered[is_removed].all()
    assert torch.equal(occluded_labels[~is_removed, 0], labels[~is_removed, 0])
    assert occluded_labels[:, 1].isnan().all()


def test_color_jitter_spans_a_third_of_the_brightness_in_each_direction():
    torch.manual_seed(0)
    gains = jitter_colors(torch.full((200, 3, 8, 8), 0.5), PerceptionConfig()).mean((1, 2, 3)) / 0.5
    assert 0.4 < gains.min() < 0.7 < 1.3 < gains.max() <= 2


def make_heatmaps(positions):
    """Return logits [frame, 1, cells, cells] with a peak at each of `positions` [frame, 2], or none for NaN."""
    distances = (get_cell_centers(CELL_COUNT, CPU) - positions[:, None]).norm(dim=-1) * CELL_COUNT / 2
    return (8 - 2 * distances.square()).nan_to_num(-20).clamp(min=-20).view(-1, 1, CELL_COUNT, CELL_COUNT)


def make_first_labels(positions):
    labels = torch.full_like(positions, math.nan)[:, None]
    labels[0, 0] = positions[0]
    return labels


def test_tracking_follows_a_peak_beside_a_stronger_distant_one():
    path = torch.linspace(0, 1, 10)[:, None] * torch.tensor([1.0, 0.3]) - 0.5
    heatmaps = torch.maximum(make_heatmaps(path), 3 + make_heatmaps(torch.tensor([[-0.7, 0.8]])))
    torch.testing.assert_close(track_points(heatmaps, make_first_labels(path))[:, 0], path, rtol=0, atol=0.02)


def test_tracking_loses_a_hidden_point_and_finds_it_after_two_confident_frames():
    path = torch.tensor(2 * [[-0.5, -0.5]] + 4 * [[math.nan, math.nan]] + 3 * [[0.6, 0.4]])
    expected = path.clone()
    expected[6] = math.nan
    labels = track_points(make_heatmaps(path), make_first_labels(path))[:, 0]
    torch.testing.assert_close(labels, expected, rtol=0, atol=0.02, equal_nan=True)


def test_static_label_is_unknown_while_the_arm_covers_the_object():
    scene = Scene(np.array([[0.5, 0.25], [-0.5, 0.25]]), np.ones(3))
    frames = np.array([scene.render_frame(), scene.render_frame(scene.positions[0]), scene.render_frame()])
    labels = label_static_points(frames, scene.positions + 0.05)
    assert labels[..., 0].isfinite().tolist() == [[True, True], [False, True], [True, True]]


@pytest.mark.parametrize("label", [(0.31, -0.52), (9.0, 9.0)], ids=["visible", "hidden"])
def test_minimum_of_the_heatmap_loss_decodes_to_the_label(label):
    heatmaps = torch.zeros(1, 1, CELL_COUNT, CELL_COUNT, requires_grad=True)
    optimizer = torch.optim.Adam([heatmaps], 0.3, betas=(0.8, 0.9))
    for _ in range(100):
        optimizer.zero_grad()
        compute_heatmap_loss(heatmaps, torch.tensor([[label]])).backward()
        optimizer.step()
    *position, visibility = locate_peaks(heatmaps)[0, 0].tolist()
    assert visibility == pytest.approx(float(label[0] < 1), abs=0.02)
    assert label[0] > 1 or position == pytest.approx(label, abs=0.015)


def test_video_round_trip_has_no_brightness_bias(tmp_path):
    frames = np.array([sample_scene(seed).render_frame() for seed in range(12)])
    writer = VideoWriter(tmp_path / "video.mp4", SIZE_PX, SIZE_PX, 10.0)
    for index, frame in enumerate(frames):
        writer.add_frame(frame, index)
    writer.close()
    errors = np.array([*read_video(tmp_path / "video.mp4")], float) - frames
    assert abs(errors.mean()) < 0.3
