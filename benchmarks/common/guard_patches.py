"""Patches that disable one guard each, to show that `benchmarks.faults` detects the guard's absence."""

import os
import sys
from pathlib import Path
from unittest import mock


def _disable_speed_limit() -> None:
    from etude_core.schema.robot_spec import PositionActionSpace

    mock.patch.object(PositionActionSpace, "limit_action", lambda _, action, *args, **kwargs: action).start()


def _disable_episode_deduplication() -> None:
    from etude_learner.trainers.online_trainer import OnlineTrainer

    mock.patch.object(OnlineTrainer, "_restore_replay", lambda self: self._state.episodes.clear()).start()


# By value of `--without`: the module of the service to patch, and the patch. Each imports only its service's code.
GUARD_PATCHES = {
    "speed-limit": ("etude_robot", _disable_speed_limit),
    "ledger": ("etude_learner", _disable_episode_deduplication),
}


def apply_patches(guards: list[str]) -> None:
    """Disable those of `guards` that belong to the service that this process runs."""
    for guard in guards:
        service_module, apply_patch = GUARD_PATCHES[guard]
        if service_module in sys.orig_argv:
            apply_patch()


def install_patches(guards: list[str], directory: Path) -> None:
    """Make each Python process that starts from now on call `apply_patches`, through a module in `directory`."""
    (directory / "sitecustomize.py").write_text(f"from {__name__} import apply_patches\n\napply_patches({guards!r})\n")
    repository_root = Path(__file__).parents[2]
    search_path = [str(directory), str(repository_root), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
