"""The arm, the camera and the base policy of the stored workspaces."""

import time

import numpy as np


class Arm:
    def __init__(self):
        self._positions = {"x": 40.0, "y": 0.0}

    def read(self):
        return self._positions

    def send(self, targets):
        self._positions = targets


class Camera:
    def __init__(self, width, height, fps):
        self._shape = (height, width, 3)
        self._period_s = 1 / fps
        self._frame_count = 0

    def read(self):
        time.sleep(self._period_s)
        self._frame_count += 1
        image = np.full(self._shape, 100 + self._frame_count % 3, np.uint8)  # equal frames are a camera fault
        image[12:26, 14:28] = (220, 30, 30)
        return image


class Policy:
    def act(self, images, state, instruction):
        angles = np.arctan2(state[1], state[0]) + 0.05 * np.arange(1, 51)
        return 40 * np.stack([np.cos(angles), np.sin(angles)], -1)
