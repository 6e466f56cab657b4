"""Validates `--workspace` for the commands that read or edit an existing workspace."""

from pathlib import Path

from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace


def require_workspace(root: Path) -> Workspace:
    """Return the workspace at `root`. Raise `EtudeError` if it has neither a rig nor an episode directory."""
    workspace = Workspace(root)
    if not workspace.rig_config_path.exists() and not workspace.episodes.root.exists():
        raise EtudeError(f"{workspace.root} is not a workspace; pass --workspace.")
    return workspace
