"""The ChArUco board that cameras are calibrated with. It fits on A4 and on Letter paper."""

import cv2
import numpy as np

BOARD_SQUARE_COUNTS = (8, 6)
SQUARE_SIZE_M = 0.028
BOARD_SIZE_M = BOARD_SQUARE_COUNTS[0] * SQUARE_SIZE_M, BOARD_SQUARE_COUNTS[1] * SQUARE_SIZE_M
CHARUCO_BOARD = cv2.aruco.CharucoBoard(
    BOARD_SQUARE_COUNTS, SQUARE_SIZE_M, 0.75 * SQUARE_SIZE_M, cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)
)


def render_board_image(pixels_per_meter: int, margin_m: float) -> np.ndarray:
    """Return the board as a uint8 grayscale image [height, width], with a white border of `margin_m`."""
    width, height = (round(side * pixels_per_meter) for side in BOARD_SIZE_M)
    return np.pad(CHARUCO_BOARD.generateImage((width, height)), round(margin_m * pixels_per_meter), constant_values=255)
