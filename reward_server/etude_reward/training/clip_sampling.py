"""Samples training clips and their progress labels from demonstrations (ReWiND, arXiv 2505.10911)."""

import numpy as np

CLIP_FRAMES = 16
REWIND_PROBABILITY = 0.8
SHORT_REWIND_PROBABILITY = 0.1  # the fraction of rewinds that go back at most three frames


def subsample_frame_indices(frame_count: int) -> np.ndarray:
    """Return the frame indices [CLIP_FRAMES] of a clip: evenly spaced, or all frames with the last one repeated."""
    if frame_count > CLIP_FRAMES:
        return np.arange(CLIP_FRAMES) * (frame_count - 1) // (CLIP_FRAMES - 1)
    return np.minimum(np.arange(CLIP_FRAMES), frame_count - 1)


def make_clip(frame_count: int, end_index: int, rewind_frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame indices and labels [CLIP_FRAMES] of a clip that plays to `end_index`, then rewinds.

    A frame's label is the fraction of the demonstration before it, in either direction of play.
    """
    frame_indices = np.concatenate(
        [np.arange(end_index), np.arange(end_index - 2, end_index - 2 - rewind_frame_count, -1)]
    )
    frame_indices = frame_indices[subsample_frame_indices(len(frame_indices))]
    return frame_indices, frame_indices / (frame_count - 1)


def sample_clip(frame_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample a clip, as in `make_clip`, of a demonstration with `frame_count` >= 2.

    It starts at the first frame, as every clip does at inference.
    """
    if rng.random() >= REWIND_PROBABILITY:
        return make_clip(frame_count, int(rng.integers(2, frame_count + 1)), 0)
    end_index = int(rng.integers(max(2, frame_count // 2), frame_count + 1))
    max_rewind = min(end_index - 1, 3 if rng.random() < SHORT_REWIND_PROBABILITY else frame_count)
    return make_clip(frame_count, end_index, int(rng.integers(1, max_rewind + 1)))
