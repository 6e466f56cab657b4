"""Starts the plugin that a rig file names."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from etude_core.config.rig_config import CameraSettings
from etude_core.errors import EtudeError
from etude_core.plugins.process import PluginProcess
from etude_robot.interfaces import Frame

DeviceRole = Literal["Arm", "Teleoperator", "Camera"]
CALL_TIMEOUT_S = 2.0  # after which the device's process is killed; the safety filter stops the arm much sooner


def start_plugin(role: DeviceRole, source: str, options: dict[str, Any], python: str, directory: Path) -> PluginProcess:
    """Start a device's process in `directory`, under the interpreter `python`, with the constructor's `options`.

    `source` is FILE.py:Class, module:Class or the name of a LeRobot device type.
    """
    display_name = f"The {role.lower()} {source}"
    if ":" in source:
        return PluginProcess(display_name, source, options, python, directory)
    adapter = f"{Path(__file__).with_name('lerobot_devices.py')}:{role}"
    return PluginProcess(
        display_name=display_name,
        class_reference=adapter,
        options={"kind": source.lower(), "options": options},
        python=python,
        working_directory=directory,
    )


def stream_frames(settings: CameraSettings, python: str, directory: Path) -> Iterator[Frame | None]:
    """Start a camera plugin and yield its frames, timestamped on arrival."""
    options = {"width": settings.width, "height": settings.height, "fps": settings.fps} | settings.options
    try:
        with contextlib.closing(start_plugin("Camera", settings.source, options, python, directory)) as camera:
            while True:
                image = np.asarray(camera.call("read", timeout_s=CALL_TIMEOUT_S))
                if image.dtype != np.uint8 or image.ndim != 3:
                    raise EtudeError(
                        f"Its plugin returned {image.dtype} {list(image.shape)}; expected uint8 RGB [height, width, 3]."
                    )
                yield Frame(image, time.monotonic())
    except EtudeError as error:
        raise EtudeError(f"delivers no frame. {str(error).rstrip('.')}") from error
