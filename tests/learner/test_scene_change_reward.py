"""A gray arm moves over a table, and sometimes pushes a red block."""

import numpy as np
import pytest
import torch

from etude_core.nn.arm_segmenter import ArmSegmenter
from etude_core.nn.modules import ModuleSpec
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.vision.thumbnails import THUMBNAIL_SIZE_PX
from etude_learner.rewards.scene_change import MAX_PROGRESS_WEIGHT, SceneChangeRegressor, align_scene_changes
from etude_reward.training.segmenter_trainer import SegmenterTrainer

pytestmark = pytest.mark.e2e

FRAME_COUNT = 12
UPDATE_COUNT = 200
TABLE = np.random.default_rng(0).normal((150, 110, 70), 2, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3))


def render_video(seed, push_px=(0, 0), offset_px=0):
    """The block starts `offset_px` to the right, and moves right and down by `push_px` in the fifth frame."""
    generator = np.random.default_rng(seed)
    frames = np.tile(TABLE, (FRAME_COUNT, 1, 1, 1))
    for index, frame in enumerate(frames):
        x, y = np.add((20 + offset_px, 30), (index >= 4) * np.array(push_px))
        frame[y : y + 8, x : x + 8] = (220, 30, 30)
        arm_left = generator.integers(0, 48)
        frame[: generator.integers(10, 50), arm_left : arm_left + 8] = 60
    return frames


@pytest.fixture(scope="module")
def compute_changes():
    torch.manual_seed(0)
    videos = [render_video(seed, (6 * (seed < 2), 0), seed - 5) for seed in range(10)]
    trainer = SegmenterTrainer(ArmSegmenter(ModuleSpec(EncoderSpec("int8"))), videos, UPDATE_COUNT)
    for _ in range(UPDATE_COUNT):
        trainer.update()

    def compute_changes(seed, push_px=(0, 0), offset_px=0):
        features = render_video(seed, push_px, offset_px).reshape(FRAME_COUNT, 1, -1)
        shift = np.array([offset_px / THUMBNAIL_SIZE_PX, 0])
        return align_scene_changes(trainer.model.compute_scene_changes(features), shift)

    return compute_changes


@pytest.fixture(scope="module")
def regressor(compute_changes):
    failures = [(compute_changes(20), False), (compute_changes(21, (0, -10)), False)]
    successes = [(compute_changes(22, (8, 0)), True), (compute_changes(23, (8, 0), 4), True)]
    return SceneChangeRegressor(failures + successes)


@pytest.mark.parametrize("offset_px", [-12, 0, 12])
def test_progress_grows_with_the_push_wherever_the_block_starts(compute_changes, regressor, offset_px):
    no_push, wrong_push, half_push, full_push = (
        regressor(compute_changes(30, push_px, offset_px), False) for push_px in ((0, 0), (0, -10), (4, 0), (8, 0))
    )
    assert no_push.max() < 0.1
    assert wrong_push.max() < 0.3 < half_push[-1] < 0.75
    assert full_push[-1] > 0.85
    assert full_push[:4].max() < 0.1


def test_push_that_is_undone_gives_no_progress(compute_changes, regressor):
    assert regressor(np.vstack([compute_changes(31, (8, 0)), compute_changes(31)]), False).max() < 0.1


def test_scene_change_has_weight_only_if_successes_change_the_scene(compute_changes, regressor):
    reaching_regressor = SceneChangeRegressor([(compute_changes(seed), seed % 2) for seed in range(40, 46)])
    assert reaching_regressor.progress_weight < 0.1 * MAX_PROGRESS_WEIGHT
    assert regressor.progress_weight > 0.9 * MAX_PROGRESS_WEIGHT
    assert reaching_regressor(compute_changes(50), True)[-1] == 1
