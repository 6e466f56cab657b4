"""Registration of a task's scene, and the regression from its shift to the arm's pose offset."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etude_core.vision import thumbnails
from etude_core.vision.thumbnails import THUMBNAIL_SIZE_PX
from etude_learner.perception.pose_offset_regression import fit_pose_offset_from_shifts, fit_pose_offset_from_successes
from etude_policy.models.layout_encoder import LayoutEncoder, SceneRegistration
from etude_policy.models.observation_encoder import ObservationEncoderSpec, PerceptionInputs
from tests.support.factories import SLIDER

TABLE = np.random.default_rng(0).uniform(90, 110, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3)).astype(np.float32)
TABLE[5:12, 5:50] = 250  # a bright static object
RED = (220, 30, 30)
BLUE = (30, 30, 220)


def render_thumbnails(x, y, width, color):
    """Return the thumbnails [1, size, size, 3] of the table with one rectangle on it."""
    image = TABLE.copy()
    image[y : y + 6, x : x + width] = color
    return image[None]


@settings(max_examples=25)
@given(st.integers(-12, 12), st.integers(-8, 12))
def test_shift_of_an_object_is_estimated_to_within_a_pixel(right, down):
    before = render_thumbnails(25, 25, 6, RED)
    shift = thumbnails.estimate_shift(before, render_thumbnails(25 + right, 25 + down, 6, RED))
    assert shift * THUMBNAIL_SIZE_PX == pytest.approx([right, down], abs=1)


def test_matrix_is_fitted_to_rigid_tasks_and_not_applied_to_others():
    generator = np.random.default_rng(0)

    def make_task(color, is_rigid):
        positions = generator.integers(16, 44, (6, 2))
        final_poses = positions @ [[0.5], [-0.25]] if is_rigid else generator.normal(0, 4, (6, 1))
        return [
            (render_thumbnails(*position, 6, color), np.linspace(0, final_pose, 9))
            for position, final_pose in zip(positions, final_poses, strict=True)
        ]

    tasks = [make_task(RED, True), make_task(BLUE, True), make_task(RED, False)]
    matrix, task_is_rigid = fit_pose_offset_from_shifts(tasks)
    assert matrix[:, 0] / THUMBNAIL_SIZE_PX == pytest.approx([0.5, -0.25], abs=0.03)
    assert task_is_rigid.tolist() == [True, True, False]
    assert not fit_pose_offset_from_shifts([make_task(RED, True)[:3]])[1].any()


def test_matrix_applies_to_an_object_that_is_carried_to_a_fixed_goal():
    positions = np.random.default_rng(0).integers(16, 44, (3, 6, 2))

    def make_demonstration(position, is_carried):
        grasp_pose = position @ [[0.5], [-0.25]]
        return render_thumbnails(*position, 6, RED), np.array([[0], grasp_pose, [7] if is_carried else grasp_pose])

    tasks = [[make_demonstration(position, index == 2) for position in positions[index]] for index in range(3)]
    assert fit_pose_offset_from_shifts(tasks)[1].all()


def test_successes_that_end_at_a_fixed_goal_leave_the_matrix_unchanged():
    generator = np.random.default_rng(0)
    scenes = [
        SceneRegistration(np.zeros(5), generator.normal(size=5), generator.normal(size=1), np.zeros(0))
        for _ in range(20)
    ]
    matrix = np.eye(7, 1)
    assert fit_pose_offset_from_successes(matrix, scenes, generator.normal(3, 0.1, (20, 1)), np.ones(1)) is matrix


@pytest.mark.parametrize("is_shift_wrong", [True, False])
def test_successes_replace_the_matrix_only_if_the_shift_is_wrong(is_shift_wrong):
    generator = np.random.default_rng(0)
    positions = generator.normal(size=20)
    direction = generator.normal(size=5)
    shifts = generator.normal(size=20) if is_shift_wrong else positions
    scenes = [
        SceneRegistration(np.zeros(5), position * direction, np.array([shift]), np.zeros(0))
        for position, shift in zip(positions, shifts, strict=True)
    ]
    matrix = np.eye(7, 1)
    final_poses = (positions + 0.1 * generator.normal(size=20))[:, None]
    fitted = fit_pose_offset_from_successes(matrix, scenes, final_poses, np.ones(1))
    offsets = np.array([[*scene.shift, *scene.difference, 1] for scene in scenes]) @ fitted
    assert (final_poses - offsets).std() < 0.15
    assert (fitted is matrix) != is_shift_wrong
    assert offsets.mean() == pytest.approx(shifts.mean())


def test_new_task_is_registered_against_the_most_similar_demonstrated_scene():
    spec = ObservationEncoderSpec(thumbnails.POOLED_THUMBNAIL_DIM, 4, ("small", "wide"))
    encoder = LayoutEncoder(SLIDER, spec, has_base=False)
    encoder.set_reference_frame("small", render_thumbnails(20, 30, 4, RED).reshape(1, -1))
    encoder.set_reference_frame("wide", render_thumbnails(20, 30, 16, BLUE).reshape(1, -1))
    encoder.task_is_rigid[:] = True
    inputs = PerceptionInputs("new", np.zeros(4), render_thumbnails(27, 26, 16, BLUE).reshape(1, 1, -1))
    before = encoder.register_scene(inputs)
    encoder.set_reference_frame("new", render_thumbnails(24, 38, 16, BLUE).reshape(1, -1))
    expected_reference = thumbnails.pool_thumbnails(render_thumbnails(20, 30, 16, BLUE)).ravel()
    for scene in (before, encoder.register_scene(inputs)):
        assert scene.shift * THUMBNAIL_SIZE_PX == pytest.approx([7, -4], abs=1)
        assert scene.reference == pytest.approx(expected_reference, abs=0.3)
