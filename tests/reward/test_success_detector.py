"""The success detector: when it is validated, what it predicts and which episodes it trains on."""

import numpy as np
import pytest
from msgspec.structs import replace

from etude.session.auto_labeler import select_training_episodes
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.vision.thumbnails import THUMBNAIL_SIZE_PX
from etude_reward.models.success_detector import LabeledEpisode, SuccessDetector
from tests.support.factories import make_start_command


def make_labeled_episode(rng, success, is_visible=True):
    """The arm moves at random. In a success, an object at a random position shifts in the last frame."""
    frames = rng.integers(58, 62, (6, 1, THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3), np.uint8)
    row, column = rng.integers(26, 38, 2)
    for index, (frame,) in enumerate(frames):
        arm_column = rng.integers(0, 44) if index else 0
        shift_px = 6 * (success and is_visible and index == 5)
        frame[4:12, arm_column : arm_column + 8] = 200
        frame[row : row + 6, column + shift_px : column + shift_px + 6] = 220, 40, 40
    return LabeledEpisode(frames, success)


def test_detector_needs_thirty_labels_of_both_classes_and_then_predicts_correctly():
    rng = np.random.default_rng(0)
    training_episodes = [make_labeled_episode(rng, index % 2 == 0) for index in range(30)]
    assert not SuccessDetector(training_episodes[:29]).validation.is_validated
    assert not SuccessDetector([make_labeled_episode(rng, index < 3) for index in range(60)]).validation.is_validated
    detector = SuccessDetector(training_episodes)
    assert detector.validation.is_validated
    for success, expected in ((True, "success"), (False, "failure")):
        scores = [detector.compute_max_score(make_labeled_episode(rng, success).thumbnails) for _ in range(50)]
        predictions = [detector.predict_outcome(score) for score in scores]
        assert predictions.count(expected) >= 40
        assert set(predictions) <= {expected, "unsure"}


@pytest.mark.parametrize("seed", range(5))
def test_detector_is_not_validated_if_success_is_invisible(seed):
    rng = np.random.default_rng(seed)
    episodes = [make_labeled_episode(rng, index % 2 == 0, is_visible=False) for index in range(30)]
    assert not SuccessDetector(episodes).validation.is_validated


def test_detector_trains_only_on_operator_labels():
    operator_labeled = EpisodeSummary("own", make_start_command(), None, "success", "label", 9, 0.9, 0)
    excluded = [
        replace(operator_labeled, is_auto_labeled=True),
        replace(operator_labeled, outcome="discarded"),
        replace(operator_labeled, termination_reason="fault"),
    ]
    assert select_training_episodes([*excluded, operator_labeled]) == [operator_labeled]
