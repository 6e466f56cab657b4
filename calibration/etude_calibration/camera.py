"""A camera's intrinsics and its pose in the rig's frame, from views of the ChArUco board."""

import time
from collections.abc import Callable

import cv2
import numpy as np

from etude_calibration.prompter import Prompter, TableRows
from etude_core.errors import EtudeError
from etude_core.storage.calibration_store import CameraModel
from etude_robot.cameras.charuco import BOARD_SIZE_M, CHARUCO_BOARD
from etude_robot.interfaces import Frame

MIN_VIEWS = 8
MAX_VIEWS = 40
MIN_CORNERS = 12
MAX_REPROJECTION_ERROR_PX = 1.0

# Corners in the board's frame [n, 3] in meters, and in the image [n, 2] in pixels.
BoardView = tuple[np.ndarray, np.ndarray]


def detect_board(image: np.ndarray) -> BoardView | None:
    """Return the corners detected in an RGB `image`, or None if there are fewer than `MIN_CORNERS`."""
    corners, ids, _, _ = cv2.aruco.CharucoDetector(CHARUCO_BOARD).detectBoard(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    if ids is None or len(ids) < MIN_CORNERS:
        return None
    return np.array(CHARUCO_BOARD.getChessboardCorners())[ids.ravel().astype(int)], corners.reshape(-1, 2)


def fit_camera_model(
    views: list[BoardView], table_view: BoardView, image_size: tuple[int, int], board_center: tuple[float, float]
) -> CameraModel:
    """Fit the intrinsics to all views, and the camera's pose in the rig's frame to `table_view`.

    In `table_view` the board lies flat, centered at `board_center` (x and y in meters), with its top edge away from the
    arms. `image_size` is the width and height in pixels.
    """
    if len(views) < MIN_VIEWS:
        raise EtudeError(f"The board was seen in {len(views)} poses and {MIN_VIEWS} are needed; bring it closer.")
    points, pixels = zip(*views, table_view, strict=True)
    error_px, camera_matrix, distortion, rotations, translations = cv2.calibrateCamera(
        points, pixels, image_size, np.eye(3), np.zeros(5), flags=cv2.CALIB_FIX_K3 | cv2.CALIB_ZERO_TANGENT_DIST
    )
    normals = np.array([cv2.Rodrigues(rotation)[0][:, 2] for rotation in rotations], float)
    if (normals @ normals.T).min() > np.cos(np.radians(20)):
        raise EtudeError("The board was never tilted, so the focal length is unknown; tilt it 30 degrees each way.")
    if error_px > MAX_REPROJECTION_ERROR_PX:
        raise EtudeError(f"The views disagree by {error_px:.1f} px; use a flat, stiff board and hold it still.")

    board_in_camera = np.eye(4)
    board_in_camera[:3, :3] = cv2.Rodrigues(rotations[-1])[0]
    board_in_camera[:3, 3] = translations[-1].ravel()
    # The board's origin is its top left corner, with x to the right, y downwards and z into the paper.
    x = board_center[0] + BOARD_SIZE_M[1] / 2
    y = board_center[1] + BOARD_SIZE_M[0] / 2
    board_in_rig = np.array([[0, -1, 0, x], [-1, 0, 0, y], [0, 0, -1, 0], [0, 0, 0, 1]])
    camera_in_rig = board_in_rig @ np.linalg.inv(board_in_camera)
    matrix_rows = tuple(map(tuple, camera_matrix.tolist()))
    pose_rows = tuple(map(tuple, camera_in_rig.tolist()))
    return CameraModel(
        size=image_size,
        matrix=matrix_rows,
        distortion=tuple(distortion.ravel().tolist()),
        error_px=error_px,
        camera_in_rig=pose_rows,
    )


def calibrate_camera(
    camera_name: str, capture_frame: Callable[[], Frame], board_center: tuple[float, float], prompter: Prompter
) -> CameraModel:
    """Prompt the operator to show the board and then to lay it at `board_center` (meters). Return the fitted model."""
    views: list[BoardView] = []
    bounding_boxes: list[np.ndarray] = []  # of each view, as fractions of the image width
    width = capture_frame().image.shape[1]

    def collect_view() -> TableRows:
        if len(views) < MAX_VIEWS and (view := detect_board(capture_frame().image)):
            bounding_box = np.concatenate([view[1].min(0), view[1].max(0)]) / width
            if all(np.abs(bounding_box - other).max() > 0.02 for other in bounding_boxes):
                views.append(view)
                bounding_boxes.append(bounding_box)
        time.sleep(0.05)
        return [("views", "needed"), (len(views), MIN_VIEWS)]

    prompter.prompt_operator(
        f"{camera_name}: show it the board near and far, in every corner, tilted each way. Pause at each pose.",
        collect_view,
    )
    position_text = (
        f"{board_center[0] * 1000:.0f} mm forward and {board_center[1] * 1000:.0f} mm left of the rig's origin"
    )
    prompter.prompt_operator(
        f"{camera_name}: lay the board flat with its centre {position_text}, "
        "and its top edge facing away from the arms."
    )
    if (table_view := detect_board(image := capture_frame().image)) is None:
        raise EtudeError(f"Camera {camera_name} does not see the board there; choose another position with --board-at.")
    return fit_camera_model(views, table_view, (image.shape[1], image.shape[0]), board_center)
