"""Progress measured by how the scene has changed. It rewards half a push, which no label does."""

import cv2
import numpy as np

from etude_core.vision.thumbnails import downsample_by_two

SCENE_CHANGE_NOISE_FLOOR = 0.12  # the norm of a change that is only the arm's edges
MAX_PROGRESS_WEIGHT = 0.5
SCENE_CHANGE_RIDGE_FACTOR = 0.3  # of the successes' mean squared norm
MAX_EPISODES_PER_OUTCOME = 100  # the latest
FRAMES_PER_FAILURE = 3


def align_scene_changes(scene_changes: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Undo `shift` [camera x 2] in `scene_changes` [frame, camera, size, size, 3], and flatten them to [frame, dim].

    A row ends in a coarse map of the change's magnitude, which transfers to layouts that no shift explains.
    """
    size = scene_changes.shape[2]
    transforms = [np.column_stack([np.eye(2), -size * camera_shift]) for camera_shift in shift.reshape(-1, 2)]
    aligned = [
        [cv2.warpAffine(image, transform, (size, size)) for image, transform in zip(images, transforms, strict=True)]
        for images in scene_changes.astype(np.float32)
    ]
    changes = downsample_by_two(np.array(aligned))
    magnitudes = 2 * downsample_by_two(abs(changes).mean(-1, keepdims=True))
    return np.hstack([changes.reshape(len(changes), -1), magnitudes.reshape(len(changes), -1)], dtype=np.float16)


class SceneChangeRegressor:
    """A ridge regression that maps the final changes of successes to 1, and the changes of failures to 0."""

    def __init__(self, episodes: list[tuple[np.ndarray, bool]]) -> None:
        """`episodes` are aligned changes [frame, dim] and whether the episode succeeded, oldest first. One did."""
        successes = np.array(
            [rows[-1] for rows, success in episodes if success][-MAX_EPISODES_PER_OUTCOME:], np.float32
        )
        failed_episodes = [rows for rows, success in episodes if not success][-MAX_EPISODES_PER_OUTCOME:]
        samples = [
            rows[np.linspace(len(rows) - 1, 0, FRAMES_PER_FAILURE, False).astype(int)] for rows in failed_episodes
        ]
        failures = np.array(samples, np.float32).reshape(-1, successes.shape[1])
        inputs = np.vstack([successes / len(successes) ** 0.5, failures / max(1, len(failures)) ** 0.5])
        targets = np.arange(len(inputs)) < len(successes)
        ridge = SCENE_CHANGE_RIDGE_FACTOR * np.square(successes).sum(1).mean() + 1e-6
        coefficients = inputs.T @ np.linalg.solve(inputs @ inputs.T + ridge * np.eye(len(inputs)), targets)
        self._coefficients = coefficients / ((successes @ coefficients).mean() + 1e-9)
        signal = float(np.square(successes.mean(0)).sum())
        # The weight of this regression in the progress. It is 0 for a task whose successes change nothing.
        self.progress_weight = MAX_PROGRESS_WEIGHT * signal / (signal + SCENE_CHANGE_NOISE_FLOOR**2)

    def __call__(self, scene_changes: np.ndarray, success: bool) -> np.ndarray:
        """Return the progress [frame] in [0, 1]. Only a change that lasts until the episode's end counts."""
        progress = (scene_changes.astype(np.float32) @ self._coefficients).clip(0, 1)
        progress[-1] = max(progress[-1], success)
        return np.minimum.accumulate(progress[::-1])[::-1].copy()
