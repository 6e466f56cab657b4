"""The demo's protocol for a user's Gymnasium environment."""

import re
from dataclasses import replace
from pathlib import Path

from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.imported_demonstrations import list_imported_demonstrations
from etude_core.errors import EtudeError
from etude_core.plugins.process import is_class_reference
from etude_core.storage.workspace import Workspace

MAX_EPISODE_STEPS = 10_000  # applies only to an environment that does not truncate its episodes earlier
MAX_NAME_PART_LENGTH = 20  # the task's name is part of series names, whose length is limited


def resolve_environment_reference(text: str) -> str:
    """Validate `FILE.py:FUNCTION` or `MODULE:FUNCTION`, and return it with an absolute path."""
    if not is_class_reference(text):
        raise EtudeError(f"--env is {text!r}; expected FILE.py:FUNCTION or MODULE:FUNCTION.")
    source, _, function_name = text.rpartition(":")
    if not source.endswith(".py"):
        return text
    if not (path := Path(source).expanduser().resolve()).is_file():
        raise EtudeError(f"--env: {source} does not exist.")
    return f"{path}:{function_name}"


def make_task_name(reference: str) -> str:
    """Return the name of the environment `reference` in file names and results. It omits the file's directory."""
    source, _, function_name = reference.rpartition(":")
    parts = (Path(source).name.removesuffix(".py"), function_name)
    return "-".join(re.sub(r"[^A-Za-z0-9]", "_", part).strip("_")[-MAX_NAME_PART_LENGTH:] or "env" for part in parts)


def make_gymnasium_config(
    config: DemoConfig, options: DemoOptions, workspace: Workspace, reference: str, has_position_actions: bool = False
) -> DemoConfig:
    """Return `config` with the single-task protocol for the environment `reference`.

    The demonstrations are the workspace's imported ones if it has any, and otherwise those of the environment's expert.
    """
    imported_count = len(list_imported_demonstrations(workspace, options.instruction))
    if 0 < imported_count < options.demonstration_count:
        raise EtudeError(
            f"--demonstrations is {options.demonstration_count}, "
            f"but {workspace.root} has only {imported_count} imported successes."
        )
    return replace(
        config,
        training_tasks=(),
        max_demonstration_steps=MAX_EPISODE_STEPS,
        max_episode_steps=MAX_EPISODE_STEPS,
        environment_reference=reference,
        simulator_options=(
            ("function", reference.rpartition(":")[2]),
            ("actions", "positions" if has_position_actions else "inferred"),
            ("demonstrations", "imported" if imported_count else "expert"),
        ),
    )
