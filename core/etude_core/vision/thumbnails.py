"""Thumbnails, their pooling and their registration.

A frame's feature vector is its DINOv2 features followed by a flattened thumbnail. The first identify what is in the
scene, and the second locates it precisely. In shapes, `side` is `THUMBNAIL_SIZE_PX`.
"""

import cv2
import numpy as np

THUMBNAIL_SIZE_PX = 56
THUMBNAIL_DIM = THUMBNAIL_SIZE_PX * THUMBNAIL_SIZE_PX * 3
_POOLED_GRID_SIZE = 8  # cells along each side of a pooled thumbnail
POOLED_THUMBNAIL_DIM = _POOLED_GRID_SIZE * _POOLED_GRID_SIZE * 3

OBJECT_WINDOW_FRACTION = 0.5  # the window around an instruction's object, as a fraction of the frame's side
OBJECT_POSITION_SCALE = 5.0  # scales object positions to a standard deviation of about 1


def _make_pooling_weights(center: float = 0, span: float = 1) -> np.ndarray:
    """Return Gaussian weights [cells, side] over a window of `span` frame sides, `center` from the frame's center.

    A kernel as wide as a cell makes the pooled values change linearly as an object moves.
    """
    cell_coordinates = (
        ((np.arange(THUMBNAIL_SIZE_PX) + 0.5) / THUMBNAIL_SIZE_PX - 0.5 - center) / span + 0.5
    ) * _POOLED_GRID_SIZE - 0.5
    weights = np.exp(-0.5 * ((cell_coordinates - np.arange(_POOLED_GRID_SIZE)[:, None]) / 0.85) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


POOLING_MATRIX = _make_pooling_weights()


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Resize `image`, RGB uint8 [height, width, 3], and flatten it to uint8 [THUMBNAIL_DIM]."""
    return cv2.resize(image, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA).ravel()


def extract_thumbnails(features: np.ndarray) -> np.ndarray:
    """Return the thumbnails of `features` [..., feature_dim] as float32 [..., side, side, 3] in [0, 255]."""
    return (
        features[..., -THUMBNAIL_DIM:]
        .reshape(*features.shape[:-1], THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3)
        .astype(np.float32)
    )


def pool_thumbnails(
    images: np.ndarray, row_weights: np.ndarray = POOLING_MATRIX, column_weights: np.ndarray = POOLING_MATRIX
) -> np.ndarray:
    """Pool thumbnails [..., side, side, 3] to [..., POOLED_THUMBNAIL_DIM], on about the scale of DINOv2's features."""
    blurred = row_weights @ np.moveaxis(images, -1, -3) @ column_weights.swapaxes(-1, -2)
    return blurred.reshape(*images.shape[:-3], POOLED_THUMBNAIL_DIM) / 4


def downsample_by_two(images: np.ndarray) -> np.ndarray:
    """Halve the side of `images` [..., side, side, channels], antialiased so that they vary smoothly with motion."""
    side = images.shape[-2]
    distances = abs(np.arange(side) - (2 * np.arange(side // 2)[:, None] + 0.5))
    weights = (np.maximum(2 - distances, 0) / 4).astype(np.float32)
    return np.moveaxis(weights @ np.moveaxis(images, -1, -3) @ weights.T, -3, -1)


def _pool_around_object(thumbnails: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Pool `thumbnails` [..., cameras, side, side, 3] in a window around `position` [cameras, 2]."""
    columns, rows = np.array(
        [[_make_pooling_weights(center, OBJECT_WINDOW_FRACTION) for center in axis] for axis in position.T]
    )[:, :, None]
    return pool_thumbnails(thumbnails, rows, columns)


def compute_pooled_features(features: np.ndarray, object_positions: np.ndarray | None = None) -> np.ndarray:
    """Replace the thumbnail in `features` [..., feature_dim] with its pooled version, giving the networks' input.

    With `object_positions` [objects, cameras, 2], `features` is [..., cameras, feature_dim], and the pooling covers a
    window around each object, averaged over the objects.
    """
    thumbnails = extract_thumbnails(features)
    pooled = (
        pool_thumbnails(thumbnails)
        if object_positions is None
        else np.mean([_pool_around_object(thumbnails, position) for position in object_positions], 0)
    )
    return np.concatenate([features[..., :-THUMBNAIL_DIM], pooled], -1, dtype=np.float32)


def encode_object_positions(object_positions: np.ndarray | None, slot_count: int, camera_count: int) -> np.ndarray:
    """Encode `object_positions` [objects, cameras, 2] as a network input [slot_count * camera_count * 2].

    The last object fills the first slot. Objects beyond `slot_count` are summed into the last slot.
    """
    inputs = np.zeros((slot_count, camera_count, 2), np.float32)
    if object_positions is not None and slot_count:
        for index, position in enumerate(object_positions[::-1]):
            inputs[min(index, slot_count - 1)] += OBJECT_POSITION_SCALE * position
    return inputs.ravel()


def _register_pair(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the shift [2] between two thumbnails, and the squared error that remains after it.

    Only edges that differ between the images are correlated, so the static background is ignored.
    """
    edges = np.array(
        [np.dstack(np.gradient(cv2.GaussianBlur(image, (0, 0), 0.7), axis=(0, 1))) for image in (before, after)]
    )
    magnitudes = np.linalg.norm(edges, axis=3, keepdims=True)
    change_weights = np.minimum(np.linalg.norm(edges[0] - edges[1], axis=2, keepdims=True) / (magnitudes.sum(0) + 1), 1)
    edges *= change_weights / np.sqrt(magnitudes + 2)
    before_spectrum, after_spectrum = np.fft.rfft2(edges, axes=(1, 2))
    correlation = np.fft.fftshift(np.fft.irfft2((before_spectrum.conj() * after_spectrum).sum(2)))
    peak = np.maximum(correlation - 0.8 * correlation.max(), 0)
    offsets = np.arange(THUMBNAIL_SIZE_PX) / THUMBNAIL_SIZE_PX - 0.5
    shift = np.array([peak.sum(0) @ offsets, peak.sum(1) @ offsets]) / (peak.sum() + 1e-9)
    return shift, float(np.square(edges).sum() - 2 * correlation.max())


def estimate_shift(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Estimate the translation of the moved object between two sets of thumbnails [cameras, side, side, 3].

    Return [cameras * 2]: right and down for each camera, in fractions of the side.
    """
    return np.concatenate([_register_pair(*pair)[0] for pair in zip(before, after, strict=True)])


def compute_registration_error(before: np.ndarray, after: np.ndarray) -> float:
    """Return the squared edge error that remains after `estimate_shift`, summed over the cameras."""
    return sum(_register_pair(*pair)[1] for pair in zip(before, after, strict=True))
