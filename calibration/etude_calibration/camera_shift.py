"""Detects a camera that has moved since the demonstrations, which would invalidate the policy trained on them."""

from collections.abc import Mapping

import cv2
import numpy as np

from etude_core.config.rig_config import RigConfig
from etude_core.errors import DamagedFileError, emit_warning
from etude_core.storage.episode_store import NO_RIG_SERIES, OTHER_ROBOTS_SERIES, EpisodeStore, format_damage_warning

MAX_SHIFT_FRACTION = 0.015  # of the image width
MIN_MATCHES = 12


def measure_image_shift(reference_image: np.ndarray, current_image: np.ndarray) -> float | None:
    """Return the median displacement of SIFT matches between two RGB images, as a fraction of the width.

    Returns None if there are fewer than `MIN_MATCHES` matches.
    """
    detector = cv2.SIFT.create(1000, contrastThreshold=0.01)
    reference_keypoints, reference_descriptors = detector.detectAndCompute(reference_image, None)
    current_keypoints, current_descriptors = detector.detectAndCompute(current_image, None)
    if min(len(reference_keypoints), len(current_keypoints)) < MIN_MATCHES:
        return None
    pairs = cv2.BFMatcher().knnMatch(reference_descriptors, current_descriptors, k=2)
    matches = [best for best, second in pairs if best.distance < 0.7 * second.distance]
    if len(matches) < MIN_MATCHES:
        return None
    # The median ignores the arms and the objects, which are meant to move.
    displacements = np.array(
        [np.subtract(current_keypoints[match.trainIdx].pt, reference_keypoints[match.queryIdx].pt) for match in matches]
    )
    return float(np.median(np.linalg.norm(displacements, axis=1)) / reference_image.shape[1])


def select_fixed_cameras(config: RigConfig, images: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `images` without those of cameras that have `on_arm`, whose view depends on the arm's pose."""
    arm_cameras = {name for name, camera in config.cameras.items() if camera.on_arm}
    return {name: image for name, image in images.items() if name not in arm_cameras}


def measure_camera_shifts(store: EpisodeStore, images: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """Return each image's shift from the first frame of the latest readable, successful demonstration, by camera name.

    The result is empty if there is no such demonstration.
    """
    demonstrations = [
        summary
        for summary in store.list_summaries()
        if summary.start.purpose == "demonstration"
        and summary.outcome == "success"
        and summary.start.series not in (OTHER_ROBOTS_SERIES, NO_RIG_SERIES)
    ]
    for summary in reversed(demonstrations):
        try:
            episode = store.load(summary.episode)
            cameras = [camera.name for camera in episode.header.spec.cameras if camera.name in images]
            return {name: measure_image_shift(next(episode.iter_images(name))[1], images[name]) for name in cameras}
        except DamagedFileError as error:
            emit_warning(format_damage_warning(summary.episode, str(error)))
    return {}


def format_shift_warning(camera: str, shift_fraction: float | None) -> str | None:
    """Return a warning if `shift_fraction` exceeds `MAX_SHIFT_FRACTION`, else None."""
    if shift_fraction is not None and shift_fraction > MAX_SHIFT_FRACTION:
        return (
            f"Camera {camera} has moved by {shift_fraction:.1%} since the demonstrations; put it back, or record again."
            f" If it is mounted on the arm, set cameras.{camera}.on_arm = true."
        )
    return None
