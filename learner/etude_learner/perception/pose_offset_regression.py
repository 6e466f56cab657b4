"""Linear regressions from a scene's layout to the offset of the arm's whole path in that layout."""

import itertools
from collections.abc import Sequence

import numpy as np

from etude_core.vision.thumbnails import estimate_shift
from etude_policy.models.layout_encoder import SceneRegistration

MAX_DEMOS_PER_TASK = 12  # whose pairs are all registered; three times as many with object positions, which cost less
REWEIGHTING_ITERATIONS = 30
MAX_UNEXPLAINED_FRACTION = 0.3  # of the median squared distance between two demonstrations' final poses
MAX_ERROR_RATIO = 0.7  # of the error with an offset to that without; above it, a task's objects move independently
MIN_SUCCESSES = 5
MAX_REPLACEMENT_ERROR_RATIO = 0.4  # to the error of the offset in use, since each replacement disturbs the networks
POSE_OFFSET_RIDGE_FACTOR = 0.3  # of the layouts' variance
INTERCEPT_VARIANCE = 10.0  # large, so that the ridge does not shrink the mean
WAYPOINT_FRACTIONS = (0.3, 0.45, 0.6, 0.8, 1.0)  # of a demonstration; an object that is carried off matters only early

# A demonstration's first thumbnails [camera, size, size, 3] or its object's positions [camera, 2], and its poses
# [observation, action_dim] in maximum chunk displacements.
DemoSample = tuple[np.ndarray, np.ndarray]


def _interpolate_waypoints(poses: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(WAYPOINT_FRACTIONS, np.linspace(0, 1, len(poses)), axis) for axis in poses.T])


def _measure_shift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (second - first).ravel() if first.ndim == 2 else estimate_shift(first, second)


def fit_pose_offset_from_shifts(tasks: Sequence[Sequence[DemoSample]]) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix [camera x 2, action_dim] from image shifts to pose offsets, and for which tasks it holds.

    The matrix is a property of the cameras, so all tasks share it.
    """
    tasks = [task[: MAX_DEMOS_PER_TASK * (3 if task[0][0].ndim == 2 else 1)] for task in tasks]
    tasks = [[(layout, _interpolate_waypoints(poses)) for layout, poses in task] for task in tasks]
    layout, waypoints = tasks[0][0]
    matrix = np.zeros((2 * len(layout), waypoints.shape[1]))
    task_is_rigid = np.zeros(len(tasks), bool)
    if sum(len(task) - 1 for task in tasks) < 2 * len(matrix):
        return matrix, task_is_rigid
    pairs = [(index, *pair) for index, task in enumerate(tasks) for pair in itertools.combinations(task, 2)]
    task_indices = np.array([index for index, _, _ in pairs])
    shifts = np.array([_measure_shift(first[0], second[0]) for _, first, second in pairs])
    offsets = np.array([second[1] - first[1] for _, first, second in pairs])
    weights = np.ones(len(pairs))
    for _ in range(REWEIGHTING_ITERATIONS):  # a pair in which two objects moved differently is an outlier
        weighted_shifts = shifts.T * weights
        matrix = np.linalg.solve(
            weighted_shifts @ shifts + 1e-4 * np.eye(len(matrix)), weighted_shifts @ offsets[:, -1]
        )
        errors = np.square(offsets - (shifts @ matrix)[:, None]).sum(2)
        weights = (1 + errors[:, -1] / (np.quantile(errors[:, -1], 0.3) + 1e-12)) ** -2
    baseline_errors = np.square(offsets).sum(2)
    if np.median(errors[:, -1]) < MAX_UNEXPLAINED_FRACTION * np.median(baseline_errors[:, -1]):
        for index in np.unique(task_indices):
            rows = task_indices == index
            task_is_rigid[index] = any(errors[rows].sum(0) < MAX_ERROR_RATIO * baseline_errors[rows].sum(0))
    return matrix, task_is_rigid


def fit_pose_offset_from_successes(
    pose_offset_matrix: np.ndarray,
    scenes: list[SceneRegistration],
    final_poses: np.ndarray,
    max_chunk_displacement: np.ndarray,
) -> np.ndarray:
    """Return a ridge regression of `final_poses` [success, action_dim] on the differences of `scenes`.

    Return `pose_offset_matrix` instead, unless the leave-one-out error is far lower than its own. That happens where
    the object that moves most in the image is not the one that matters.
    """
    success_count = len(scenes)
    shift_dim = len(scenes[0].shift)
    if success_count < MIN_SUCCESSES:
        return pose_offset_matrix
    inputs = np.array([[*scene.shift, *scene.difference, 1] for scene in scenes])
    final_poses = final_poses * (max_chunk_displacement > 0)
    axis_weights = 1 / np.where(max_chunk_displacement > 0, max_chunk_displacement, np.inf)
    residuals = final_poses - inputs @ pose_offset_matrix
    mean_layout = inputs[:, shift_dim:-1].mean(0)
    layouts = inputs[:, shift_dim:-1] - mean_layout
    variance = layouts.var(0).sum() + 1e-9
    gram = layouts @ layouts.T / variance + POSE_OFFSET_RIDGE_FACTOR * np.eye(success_count) + INTERCEPT_VARIANCE
    inverse = np.linalg.inv(gram)
    duals = inverse @ (final_poses - final_poses.mean(0))
    leave_one_out_error = np.square(duals / np.diag(inverse)[:, None] * axis_weights).mean()
    present_error = (residuals * axis_weights).var(0, ddof=1).mean()
    # Final poses that no layout moves are no evidence against an offset that locates an object to be carried there.
    error_without_offset = (final_poses * axis_weights).var(0, ddof=1).mean()
    max_ratio = MAX_REPLACEMENT_ERROR_RATIO if inputs[:, :shift_dim].any() else MAX_ERROR_RATIO
    max_error = min(max_ratio * present_error, MAX_ERROR_RATIO * error_without_offset)
    if not pose_offset_matrix[shift_dim:].any() and leave_one_out_error > max_error:
        return pose_offset_matrix
    slopes = layouts.T @ duals / variance
    # The intercept keeps the mean offset of these successes, so that what the policy has learned stays valid.
    intercept = (final_poses - residuals).mean(0) - mean_layout @ slopes
    return np.vstack([np.zeros((shift_dim, len(max_chunk_displacement))), slopes, intercept])
