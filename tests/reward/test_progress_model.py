"""Clip sampling and the progress model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude_core.schema.encoder_spec import EncoderSpec
from etude_reward.models.progress_model import ProgressModel, RewardSpec, compute_path_length
from etude_reward.training import clip_sampling
from etude_reward.training.progress_trainer import ProgressTrainer, TaskVideos


def test_rewound_clip_labels_follow_frame_indices():
    frames, labels = clip_sampling.make_clip(frame_count=9, end_index=5, rewind_frame_count=3)
    assert frames.tolist() == [0, 1, 2, 3, 4, 3, 2] + [1] * 9
    assert (labels * 8).tolist() == [0, 1, 2, 3, 4, 3, 2] + [1] * 9


def test_a_long_clip_keeps_its_first_and_last_frames():
    frames, labels = clip_sampling.make_clip(frame_count=31, end_index=31, rewind_frame_count=0)
    assert frames.tolist() == list(range(0, 31, 2))
    assert (labels[0], labels[-1]) == (0, 1)


@given(st.integers(2, 300), st.integers(0, 1000))
def test_sampled_clip_plays_forward_then_rewinds_within_bounds(length, seed):
    frames, labels = clip_sampling.sample_clip(length, np.random.default_rng(seed))
    turning_index = frames.argmax()
    assert 0 <= frames[0] == frames.min() <= frames.max() < length
    assert (np.diff(frames[: turning_index + 1]) >= 0).all()
    assert (np.diff(frames[turning_index:]) <= 0).all()
    assert labels == pytest.approx((frames - frames[0]) / (length - 1 - frames[0]))


def test_path_length_ignores_stalls_and_decreases_on_reversal():
    corners = torch.tensor([[0.0, 0], [3, 0], [3, 0], [3, 4], [3, 0], [0, 0]])
    assert (compute_path_length(corners[None])[0] * 2**0.5).tolist() == pytest.approx([0, 3, 3, 7, 3, 0], abs=1e-3)


@pytest.fixture(scope="module")
def trained_model():
    """Two tasks with three paraphrases each. A task moves the features in its own direction from a random scene."""
    rng = np.random.default_rng(0)
    directions = 3 * rng.normal(size=(2, 12))
    text_embeddings = rng.normal(size=(2, 6))

    def make_video(task, progress):
        return np.outer(progress, directions[task]) + 0.2 * rng.normal(size=12)

    tasks = [
        TaskVideos(
            [make_video(task, np.linspace(0, 1, 14)) for _ in range(5)], text_embedding + 0.1 * rng.normal(size=(3, 6))
        )
        for task, text_embedding in enumerate(text_embeddings)
    ]
    torch.manual_seed(0)
    trainer = ProgressTrainer(
        ProgressModel(
            RewardSpec(
                encoder=EncoderSpec("int8"), image_features=12, text_features=6, image_components=8, text_components=4
            )
        ),
        tasks,
        500,
    )
    for _ in range(500):
        trainer.update()
    return trainer.model.eval(), make_video, text_embeddings


@pytest.mark.e2e
def test_progress_depends_on_the_task_and_not_on_elapsed_time(trained_model):
    model, make_video, text_embeddings = trained_model
    rewound_progress = np.r_[0:1:9j, 1:0.25:7j]
    assert model.predict_progress(text_embeddings[0], make_video(0, rewound_progress)[:, None]) == pytest.approx(
        rewound_progress, abs=0.2
    )
    assert model.predict_progress(text_embeddings[0], make_video(0, np.zeros(30))[:, None]).max() < 0.2
    assert model.predict_progress(text_embeddings[1], make_video(0, rewound_progress)[:, None]).max() < 0.2


@pytest.mark.e2e
@given(st.integers(1, 39))
def test_progress_does_not_depend_on_later_frames(trained_model, frame_count):
    model, make_video, text_embeddings = trained_model
    features = np.stack([make_video(0, np.linspace(0, 1, 40)), make_video(0, np.linspace(0, 0.5, 40))], axis=1)
    changed = np.concatenate([features[:frame_count], -features[frame_count:]])
    scores = model.predict_progress(text_embeddings[0], features)
    assert model.predict_progress(text_embeddings[0], changed)[:frame_count] == pytest.approx(
        scores[:frame_count], abs=1e-5
    )
    assert model.predict_progress(text_embeddings[0], changed)[-1] != pytest.approx(scores[-1], abs=1e-3)
    live_scores = model.predict_progress(text_embeddings[0], features[:frame_count], start_index=frame_count - 1)
    assert live_scores == pytest.approx([scores[frame_count - 1]], abs=1e-5)
