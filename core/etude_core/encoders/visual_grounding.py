"""Locates each image of an instruction in an episode's first frames.

Color histograms and DINOv2's early patch tokens propose candidates. If there are several, the full DINOv2 model ranks a
crop of each.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import Episode
from etude_core.storage.safetensors_io import load_tensors, save_tensors
from etude_core.transport.frame_compression import resize_to_square
from etude_core.vision import prompt_images
from etude_core.vision.thumbnails import THUMBNAIL_DIM

SEARCH_SIZE_PX = 224  # frames are resized to this square
PATCH_GRID_SIZE = 16  # DINOv2 patches along each side
MAX_CANDIDATES = 3
MIN_RELATIVE_SCORE = 0.25  # of a candidate, as a fraction of the best score
# Top, left and size in px of each copy of a prompt image on the canvas. There are two, since its scale is unknown.
_CANVAS_PLACEMENTS = ((28, 28, 42), (112, 126, 70))
_HUE_BINS = 18
_LEVEL_BINS = 4
_LEVEL_SMOOTHING = np.exp(-np.square(np.arange(_LEVEL_BINS) - np.arange(_LEVEL_BINS)[:, None]))


def _quantize_colors(image: np.ndarray) -> np.ndarray:
    """Return each pixel's HSV bin index [height, width]."""
    hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV).astype(np.int32))
    return (
        hue * _HUE_BINS // 180 * _LEVEL_BINS + saturation * _LEVEL_BINS // 256
    ) * _LEVEL_BINS + value * _LEVEL_BINS // 256


def _compute_color_histogram(color_bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a normalized HSV histogram, smoothed to tolerate changes of lighting."""
    counts = np.bincount(color_bins.ravel(), weights.ravel(), _HUE_BINS * _LEVEL_BINS**2).reshape(
        _HUE_BINS, _LEVEL_BINS, _LEVEL_BINS
    )
    counts[:, 0] = counts[:, 0].mean(0)  # gray has no hue
    counts = 3 * counts + np.roll(counts, 1, 0) + np.roll(counts, -1, 0)
    counts = _LEVEL_SMOOTHING @ counts @ _LEVEL_SMOOTHING
    return counts.ravel() / counts.sum()


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-9)


@dataclass(frozen=True)
class _AppearanceDescriptor:
    patch_embedding: np.ndarray
    color_histogram: np.ndarray
    class_embedding: np.ndarray


class _EmptyMetadata(Struct):
    pass


class ObjectLocalizer:
    """Finds the objects of an instruction's images in camera frames, and caches their positions by episode."""

    def __init__(self, encoders: Encoders) -> None:
        self._cache_directory = encoders.directory / "places"
        self._patch_encoder = encoders.with_spec(replace(encoders.spec, size=SEARCH_SIZE_PX, grid=PATCH_GRID_SIZE))
        self._full_depth_encoder = encoders.with_spec(replace(encoders.spec, layers=100, grid=1))
        self._get_descriptor = lru_cache(maxsize=256)(self._compute_descriptor)

    def _encode_patches(self, image: np.ndarray) -> np.ndarray:
        tokens = (
            self._patch_encoder.encode_image(image)[:-THUMBNAIL_DIM]
            .astype(np.float32)
            .reshape(1 + PATCH_GRID_SIZE**2, -1)[1:]
        )
        return tokens - tokens.mean(0)

    def _encode_class_token(self, image: np.ndarray) -> np.ndarray:
        return _normalize(
            self._full_depth_encoder.encode_image(image)[:-THUMBNAIL_DIM].astype(np.float32).reshape(2, -1)[0]
        )

    def _compute_descriptor(self, jpeg: bytes) -> _AppearanceDescriptor:
        """Describe the object in `jpeg`, weighting pixels by their centrality and difference from the border color."""
        prompt_image = prompt_images.decode_jpeg(jpeg)
        background = np.median(
            np.concatenate([prompt_image[0], prompt_image[-1], prompt_image[:, 0], prompt_image[:, -1]]), 0
        )
        center_weights = np.outer(*map(np.hanning, prompt_image.shape[:2])) ** 0.25
        mask = center_weights * np.clip(np.linalg.norm(prompt_image - background, axis=2) / 40, 0.05, 1)
        canvas = np.full((SEARCH_SIZE_PX, SEARCH_SIZE_PX, 3), background, np.uint8)
        weights = np.zeros((SEARCH_SIZE_PX, SEARCH_SIZE_PX))
        for top, left, size in _CANVAS_PLACEMENTS:
            window = np.s_[top : top + size, left : left + size]
            canvas[window] = resize_to_square(prompt_image, size)
            weights[window] = resize_to_square(mask, size)
        patch_embedding = _normalize(
            np.square(resize_to_square(weights, PATCH_GRID_SIZE)).ravel() @ self._encode_patches(canvas)
        )
        return _AppearanceDescriptor(
            patch_embedding,
            _compute_color_histogram(_quantize_colors(canvas), np.square(weights)),
            self._encode_class_token(resize_to_square(prompt_image, 56)),
        )

    def _locate_object(self, descriptor: _AppearanceDescriptor, image: np.ndarray, patches: np.ndarray) -> np.ndarray:
        color_bins = _quantize_colors(resized := resize_to_square(image, SEARCH_SIZE_PX))
        patch_norms = np.linalg.norm(patches, axis=1)
        color_likelihood = descriptor.color_histogram / (
            descriptor.color_histogram + 10 * _compute_color_histogram(color_bins, np.ones(color_bins.shape)) + 1e-4
        )
        color_scores = cv2.GaussianBlur(color_likelihood[color_bins].astype(np.float32), (0, 0), 6)
        patch_scores = (patches @ descriptor.patch_embedding / (patch_norms + 0.3 * patch_norms.mean() + 1e-9)).reshape(
            PATCH_GRID_SIZE, PATCH_GRID_SIZE
        )
        patch_scores = cv2.GaussianBlur(
            cv2.resize(patch_scores, (SEARCH_SIZE_PX, SEARCH_SIZE_PX), interpolation=cv2.INTER_CUBIC), (0, 0), 5
        )
        scores = color_scores * patch_scores.clip(0.01)
        candidates = list[tuple[float, np.ndarray, int]]()
        best_score = scores.max()
        grid = np.indices(scores.shape)[::-1]
        while len(candidates) < MAX_CANDIDATES and scores.max() >= MIN_RELATIVE_SCORE * best_score:
            y, x = np.unravel_index(scores.argmax(), scores.shape)
            regions = cv2.connectedComponents((scores >= 0.35 * scores[y, x]).astype(np.uint8))[1]
            region = regions == regions[y, x]
            weights = color_scores * region + 1e-12
            size = int(np.clip(1.5 * region.sum() ** 0.5, 28, SEARCH_SIZE_PX))
            candidates.append((scores[y, x] / best_score, (grid * weights).sum((1, 2)) / weights.sum(), size))
            scores[cv2.dilate(region.astype(np.uint8), np.ones((13, 13), np.uint8)) > 0] = -1

        def compute_match_score(candidate: tuple[float, np.ndarray, int]) -> float:
            score, center, size = candidate
            return (
                0.3 * score
                + self._encode_class_token(cv2.getRectSubPix(resized, (size, size), center.tolist()))
                @ descriptor.class_embedding
            )

        return (
            (max(candidates, key=compute_match_score) if candidates[1:] else candidates[0])[1] + 0.5
        ) / SEARCH_SIZE_PX - 0.5

    def locate_objects(self, instruction: Instruction, images: Sequence[np.ndarray]) -> np.ndarray | None:
        """Locate each image of `instruction` in `images`, one RGB uint8 frame per camera.

        Return [objects, cameras, 2]: right and down from the frame's center, in fractions of its side. Return None for
        a text-only instruction.
        """
        if not (descriptors := [self._get_descriptor(prompt_image.jpeg) for prompt_image in instruction.images]):
            return None
        views = [(image, self._encode_patches(image)) for image in images]
        return np.array(
            [[self._locate_object(descriptor, *view) for view in views] for descriptor in descriptors], np.float32
        )

    def save_object_positions(self, episode: str, instruction: Instruction, object_positions: np.ndarray) -> None:
        """Cache `object_positions` [objects, cameras, 2] for `episode` and the images of `instruction`."""
        save_tensors(
            self._cache_directory / f"{episode}-{instruction.image_digest}.safetensors",
            {"places": object_positions},
            _EmptyMetadata(),
        )

    def get_object_positions(self, episode: Episode, instruction: Instruction) -> np.ndarray | None:
        """Return the positions that the policy server cached, or else run `locate_objects` on the first frames."""
        name = episode.header.episode
        if not instruction.images:
            return None
        with contextlib.suppress(FileNotFoundError, EtudeError):
            return load_tensors(
                self._cache_directory / f"{name}-{instruction.image_digest}.safetensors", _EmptyMetadata
            )[0]["places"]
        object_positions = self.locate_objects(instruction, list(next(episode.iter_observations())[1].values()))
        assert object_positions is not None
        self.save_object_positions(name, instruction, object_positions)
        return object_positions
