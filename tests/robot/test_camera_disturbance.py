import numpy as np
import pytest

from etude_core.schema.episode_records import SceneSeed
from etude_robot.sim.camera_disturbance import CameraDisturbance

GRAY_IMAGE = np.full((100, 100, 3), 100, np.uint8)


@pytest.mark.parametrize(("seed", "expected_gain"), [(0, 0.7), (1, 1.3)])
def test_light_applies_a_gain_a_tint_and_noise(seed, expected_gain):
    image = CameraDisturbance(SceneSeed("", seed, disturbance="light")).disturb_image("top", GRAY_IMAGE)
    assert image.mean((0, 1)) == pytest.approx([100 * expected_gain] * 3, rel=0.101)
    assert np.ptp(image.mean((0, 1))) > 1
    assert image.std((0, 1)) == pytest.approx([3] * 3, abs=0.1)


def test_a_camera_is_shifted_by_two_percent_for_the_whole_episode():
    image = np.zeros_like(GRAY_IMAGE)
    image[48:53, 48:53] = 255
    disturbance = CameraDisturbance(SceneSeed("", 0, disturbance="camera_shift"))
    shifted_image = disturbance.disturb_image("top", image)
    centroid = (np.indices((100, 100)) * shifted_image[..., 0]).sum((1, 2)) / shifted_image[..., 0].sum()
    assert np.linalg.norm(centroid - 50) == pytest.approx(2, abs=0.05)
    assert np.array_equal(disturbance.disturb_image("top", image), shifted_image)


def test_each_frozen_camera_repeats_its_own_first_frame():
    disturbance = CameraDisturbance(SceneSeed("", 0, disturbance="frozen_camera"))
    frames = [("top", 0), ("wrist", 1), ("top", 2), ("wrist", 3)]
    assert [disturbance.disturb_image(name, GRAY_IMAGE + offset).max() for name, offset in frames] == [100, 101] * 2
