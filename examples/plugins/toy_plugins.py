"""One plugin of each kind, for a simulated rig with two axes whose task is to follow a circle. The tests use them."""

import time
from pathlib import Path

import numpy as np

RIG_FILE = f"""
kind = "plugin"
time_limit_s = 60
arm = {{ source = "{__file__}:Arm" }}
leader = {{ source = "{__file__}:Leader" }}
joints = {{ x = [-100, 100, 150], y = [-100, 100, 150] }}
cameras.eye = {{ kind = "plugin", source = "{__file__}:Camera", width = 64, height = 48 }}
"""
RADIUS = 40.0  # of the circle, in joint units
ANGULAR_SPEED_RAD_S = 1.5


def compute_circle_points(angles_rad: np.ndarray) -> np.ndarray:
    """Return the circle's points [..., 2] at `angles_rad` [...]."""
    return RADIUS * np.stack([np.cos(angles_rad), np.sin(angles_rad)], -1)


class Arm:
    """Reaches each target at once. A file `fault` that holds `hang`, `stick` or `raise` injects that fault."""

    def __init__(self) -> None:
        self._positions = {"X": RADIUS, "Y": 0.0}
        self._is_stuck = False

    def read(self) -> dict[str, float]:
        """Return the position of each joint by name."""
        fault = Path("fault").read_text() if Path("fault").exists() else ""
        if fault == "raise":
            raise OSError("no status packet")
        if fault == "hang":
            time.sleep(60)
        self._is_stuck = fault == "stick"
        return self._positions

    def send(self, targets: dict[str, float]) -> None:
        """Move to `targets`, and append them to the file `sent`."""
        with Path("sent").open("a") as log:
            print(*targets.values(), file=log)
        if not self._is_stuck:
            self._positions = targets


class Leader:
    """A leader arm that follows the circle in real time."""

    def read(self) -> dict[str, float]:
        """Return the position of each joint by name."""
        point = compute_circle_points(np.array(ANGULAR_SPEED_RAD_S * time.monotonic()))
        return dict(zip("xy", point, strict=True))


class Camera:
    """Renders gray noise, with a red square while a file `lamp` exists."""

    def __init__(self, width: int, height: int, fps: int) -> None:
        self._shape = (height, width, 3)
        self._period_s = 1 / fps
        self._rng = np.random.default_rng(0)

    def read(self) -> np.ndarray:
        """Wait for one frame period, and return the frame."""
        time.sleep(self._period_s)
        return self.render_image(is_lamp_on=Path("lamp").exists())

    def render_image(self, is_lamp_on: bool) -> np.ndarray:
        """Return an RGB uint8 frame [height, width, 3]."""
        image = self._rng.integers(100, 104, self._shape, np.uint8)
        image[10:20, 10:20, 0] += np.uint8(120 * is_lamp_on)
        return image


class Policy:
    """A base policy that follows the circle from the arm's present angle."""

    def act(self, images: dict[str, np.ndarray], state: np.ndarray, instruction: str) -> np.ndarray:
        """Return the position targets [50, 2] of the next 50 ticks at 30 Hz."""
        return compute_circle_points(np.arctan2(state[1], state[0]) + ANGULAR_SPEED_RAD_S * np.arange(1, 51) / 30)


class SlowPolicy(Policy):
    """`Policy` with 0.3 s of inference latency."""

    def act(self, images: dict[str, np.ndarray], state: np.ndarray, instruction: str) -> np.ndarray:
        """Return the targets of `Policy.act` after the delay."""
        time.sleep(0.3)
        return super().act(images, state, instruction)


class Reward:
    """A reward whose progress is the brightness of the frames."""

    def progress(self, images: dict[str, np.ndarray], instruction: str) -> np.ndarray:
        """Return the progress [frames] in [0, 1] of RGB uint8 [frames, height, width, 3] by camera."""
        return np.mean([frames.mean((1, 2, 3)) / 255 for frames in images.values()], 0)
