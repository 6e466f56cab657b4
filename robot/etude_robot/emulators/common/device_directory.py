"""Creates an emulator's temporary device directory, its cameras, and a workspace's symlink to it."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mujoco

from etude_core.errors import EtudeError
from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.sim.headless_rendering import RENDERER_UNAVAILABLE_MESSAGE


@contextlib.contextmanager
def open_device_directory(
    model: mujoco.MjModel, data: mujoco.MjData, symlink_path: Path | None
) -> Iterator[tuple[Path, SceneCameras]]:
    """Yield the directory and the running cameras. Raises `EtudeError` if the renderer cannot start."""
    sys.setswitchinterval(0.0002)  # s; bounds how long the rendering thread can delay a device's reply
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-emulator-")))
        cameras = SceneCameras(model, directory)
        cameras.physics_states.append((time.monotonic(), data.qpos.copy()))
        cameras.thread.start()
        stack.callback(cameras.close)
        while not cameras.ready.wait(0.05):
            if not cameras.thread.is_alive():
                raise EtudeError(f"{RENDERER_UNAVAILABLE_MESSAGE}.")
        if symlink_path:
            symlink_path.unlink(missing_ok=True)
            symlink_path.symlink_to(directory)
            stack.callback(symlink_path.unlink, missing_ok=True)
        yield directory, cameras
