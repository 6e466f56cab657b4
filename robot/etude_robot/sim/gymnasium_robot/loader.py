"""Imports the user's code and reports its exceptions."""

import contextlib
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from etude_core.errors import EtudeError
from etude_robot.sim.headless_rendering import select_headless_renderer

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def report_exceptions(operation: str) -> Iterator[None]:
    """Log the traceback of an exception in the user's code, and raise a one-line `EtudeError` for `operation`."""
    try:
        yield
    except EtudeError:
        raise
    except Exception as error:
        logger.exception("%s failed", operation)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        description = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise EtudeError(
            f"--env: {operation} raised {description} ({Path(frame.filename).name}, line {frame.lineno}); "
            "the traceback is in the workspace's logs/robot.log."
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Import the file `path`. It can import its neighbors, and can have the name of an installed module."""
    sys.path.append(str(path.parent))
    module_spec = importlib.util.spec_from_file_location("etude_user_environment", path)
    if module_spec is None or module_spec.loader is None:
        raise EtudeError(f"--env: {path} is not a Python file.")
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_spec.name] = module
    module_spec.loader.exec_module(module)
    return module


def load_environment(reference: str) -> gymnasium.Env[Any, Any]:
    """Call the function that `reference` names as `FILE.py:FUNCTION` or `MODULE:FUNCTION`, with no arguments."""
    source, _, function_name = reference.rpartition(":")
    select_headless_renderer()
    with report_exceptions(f"importing {source}"):
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not callable(function := getattr(module, function_name, None)):
        raise EtudeError(f"--env: {source} has no function {function_name!r}.")
    with report_exceptions(f"{function_name}()"):
        environment = function()
    if not isinstance(environment, gymnasium.Env):
        raise EtudeError(f"--env: {function_name}() returned {type(environment).__name__}; expected a gymnasium.Env.")
    return environment
