"""Finds objects without annotation, as the regions in which the first frames of a task's episodes differ.

Every episode starts from the home pose, so the arm and the table are the same in those frames, for a wrist camera too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

WORKING_SIZE_PX = 112
TEMPLATE_RADIUS_PX = 6
MIN_EPISODES = 3  # for a median background
MAX_DISCOVERY_EPISODES = 16  # the latest
MAX_TEMPLATE_EPISODES = 6
TEMPLATES_PER_EPISODE = 12
FOREGROUND_RANGE = (0.12, 0.37)  # color distances from the background, in mean intensities, that count as 0 and as 1
MIN_FOREGROUND_DENSITY = 0.12
MIN_MATCH_SCORE = 0.3
MIN_TRACK_SCORE = 0.12
MIN_SEPARATION_PX = 8.0
MIN_DISPLACEMENT_STD_PX = 0.8
MAX_POINTS_PER_RIGID_BODY = 2
MANIPULATED_SCORE_FACTOR = 2.0

_NEIGHBORHOOD = np.ones((3, 3), np.uint8)
_WINDOW = np.outer(*2 * [cv2.getGaussianKernel(2 * TEMPLATE_RADIUS_PX + 1, 0.7 * TEMPLATE_RADIUS_PX, cv2.CV_32F)])


class _Candidate(NamedTuple):
    score: float
    positions: np.ndarray  # [episode, 2] in px; NaN where the template has no match


def normalize_illumination(frames: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Scale each color channel of float `frames` [frame, size, size, 3] by its median ratio to `reference`."""
    ratios = (frames / reference)[:, ::2, ::2].reshape(len(frames), -1, 3)
    return frames / np.median(ratios, 1)[:, None, None]


def _resize_frames(frames: np.ndarray) -> np.ndarray:
    size = (WORKING_SIZE_PX, WORKING_SIZE_PX)
    resized = np.array([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames], np.float32)
    return resized + 4  # keeps the ratios of black pixels finite


def _compute_foreground(frames: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return weights [frame, size, size] in [0, 1]. A difference that a shift of 1 px explains counts half."""
    low = cv2.erode(background, _NEIGHBORHOOD)
    high = cv2.dilate(background, _NEIGHBORHOOD)
    distances = np.linalg.norm(frames - background, axis=-1) + np.linalg.norm(frames - frames.clip(low, high), axis=-1)
    return np.interp(distances / 2, FOREGROUND_RANGE, (0, 1)).astype(np.float32)


def _find_peaks(foreground: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the x and y of the densest regions of `foreground` [size, size], with non-maximum suppression."""
    density = cv2.GaussianBlur(foreground, (0, 0), 1.5) + 0.3 * cv2.GaussianBlur(foreground, (0, 0), 4)
    for _ in range(TEMPLATES_PER_EPISODE):
        _, maximum, _, (x, y) = cv2.minMaxLoc(density)
        if maximum < MIN_FOREGROUND_DENSITY:
            return
        cv2.circle(density, (x, y), round(MIN_SEPARATION_PX), 0, cv2.FILLED)
        yield x, y


def _pad_images(images: np.ndarray) -> np.ndarray:
    padding = [(0, 0), *2 * [(TEMPLATE_RADIUS_PX, TEMPLATE_RADIUS_PX)], (0, 0)]
    return np.pad(images, padding[: images.ndim], "edge")


def _match_template(
    frames: np.ndarray, foregrounds: np.ndarray, background: np.ndarray, episode_index: int, x: int, y: int
) -> _Candidate:
    """Locate the patch at `x`, `y` of one of the padded `frames` in all of them. An ambiguous match scores low."""
    window = np.s_[y : y + 2 * TEMPLATE_RADIUS_PX + 1, x : x + 2 * TEMPLATE_RADIUS_PX + 1]
    template = frames[episode_index][window]
    foreground = foregrounds[episode_index][window]
    weights = (_WINDOW * (0.75 * foreground + 0.25 * cv2.dilate(foreground, _NEIGHBORHOOD) + 0.02))[..., None]
    background_error = (weights * np.square(template - background[window])).sum()
    foreground_kernel = foreground * _WINDOW / (np.square(foreground) * _WINDOW).sum()
    rows, columns = np.indices((WORKING_SIZE_PX, WORKING_SIZE_PX))
    positions = np.full((len(frames), 2), np.nan)
    margins = np.zeros(len(frames))
    for index, frame in enumerate(frames):
        errors = cv2.matchTemplate(frame, template, cv2.TM_SQDIFF, mask=np.sqrt(weights).repeat(3, 2))
        overlap = cv2.matchTemplate(foregrounds[index], foreground_kernel, cv2.TM_CCORR)
        scores = np.exp(-2 * errors / background_error) * np.minimum(overlap + 0.3, 1)
        _, best_score, _, (best_x, best_y) = cv2.minMaxLoc(scores)
        if best_score > MIN_MATCH_SCORE:
            distances = np.hypot(columns - best_x, rows - best_y)
            peak = np.maximum(scores - 0.7 * best_score, 0) * (distances <= 2)
            positions[index] = np.array([(peak * columns).sum(), (peak * rows).sum()]) / peak.sum()
            margins[index] = best_score - scores[distances > 4.5].max()
    return _Candidate(margins.mean() * (0.6 + 0.8 * (foreground * _WINDOW).sum()), positions)


def _get_common_positions(positions: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_common = np.isfinite(positions + other).all(1)
    return positions[is_common], other[is_common]


def _is_duplicate(positions: np.ndarray, other: np.ndarray) -> bool:
    positions, other = _get_common_positions(positions, other)
    return bool(len(positions) and np.median(np.linalg.norm(positions - other, axis=1)) < MIN_SEPARATION_PX)


def _is_same_rigid_body(positions: np.ndarray, other: np.ndarray) -> bool:
    positions, other = _get_common_positions(positions, other)
    return bool(len(positions) >= 4 and (positions - other).var(0).sum() < 0.25 * positions.var(0).sum())


def discover_objects(first_frames: np.ndarray, last_frames: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """Return the positions [episode, point, 2] of at most `count` new object points in `first_frames`.

    The frames are uint8 [episode, size, size, 3], of one camera. Positions are x and y in [-1, 1], and NaN where a
    point is not found. `known` holds those of the points that exist already. A point whose position has changed in
    `last_frames` is preferred, since it is on an object that the task moves.
    """
    episode_count = len(first_frames)
    if episode_count < MIN_EPISODES or not count:
        return np.zeros((episode_count, 0, 2))
    frames = _resize_frames(first_frames)
    for _ in range(2):
        frames = normalize_illumination(frames, np.median(frames, 0))
    frames /= frames.mean()
    background = np.median(frames, 0)
    foregrounds = _compute_foreground(frames, background)
    changes = np.linalg.norm(normalize_illumination(_resize_frames(last_frames), background) - frames, axis=-1)

    padded = (_pad_images(frames), _pad_images(foregrounds), _pad_images(background[None])[0])
    candidates = []
    for episode_index in range(min(episode_count, MAX_TEMPLATE_EPISODES)):
        for x, y in _find_peaks(foregrounds[episode_index]):
            score, positions = _match_template(*padded, episode_index, x, y)
            (found,) = np.isfinite(positions[:, 0]).nonzero()
            if score > MIN_TRACK_SCORE and len(found) >= max(2, episode_count / 2):
                columns, rows = positions[found].round().astype(int).T
                is_manipulated = np.median(changes[found, rows, columns]) > FOREGROUND_RANGE[1]
                if positions[found].std(0).max() > MIN_DISPLACEMENT_STD_PX:
                    candidates.append(_Candidate(score * MANIPULATED_SCORE_FACTOR**is_manipulated, positions))

    selected = list((known.swapaxes(0, 1) + 1) * WORKING_SIZE_PX / 2 - 0.5)
    for _, positions in sorted(candidates, key=lambda candidate: -candidate.score):
        is_redundant = sum(_is_same_rigid_body(positions, other) for other in selected) >= MAX_POINTS_PER_RIGID_BODY
        if not is_redundant and not any(_is_duplicate(positions, other) for other in selected):
            selected.append(positions)
    new_positions = np.array(selected[known.shape[1] :][:count]).reshape(-1, episode_count, 2).swapaxes(0, 1)
    return (2 * new_positions + 1) / WORKING_SIZE_PX - 1
