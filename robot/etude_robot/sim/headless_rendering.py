"""Configures MuJoCo's renderer for a machine with no display."""

import contextlib
import os
import sys
from collections.abc import Iterator

from etude_core.errors import EtudeError

RENDERER_UNAVAILABLE_MESSAGE = (
    "The simulator cannot start; on Debian or Ubuntu, run `apt-get install libegl1 libgl1-mesa-dri`"
)


def select_headless_renderer() -> None:
    """Set the environment variables that MuJoCo reads when it is imported, unless the user has set them."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    # On small frames, the threads of Mesa's software renderer cost more time than they save.
    os.environ.setdefault("LP_NUM_THREADS", "0")


@contextlib.contextmanager
def use_headless_rendering() -> Iterator[None]:
    """Select the headless renderer, and report its failure as an `EtudeError`. Import MuJoCo inside this context."""
    select_headless_renderer()
    try:
        yield
    except EtudeError:
        raise
    except Exception as error:  # the GL bindings raise many exception types
        raise EtudeError(f"{RENDERER_UNAVAILABLE_MESSAGE} ({' '.join(str(error).split())}).") from error
