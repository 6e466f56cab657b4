"""Validates the arguments of the Python interface, as the parser does for the commands."""

import os
from pathlib import Path
from typing import get_args

from etude_core.errors import EtudeError

PathArgument = str | os.PathLike[str]


def resolve_workspace_root(path: PathArgument) -> Path:
    """Return `path` as an absolute path. Raise `EtudeError` unless it is a workspace's directory."""
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        raise EtudeError(f"path is {str(path)!r}, which is not a directory; expected a workspace.")
    if not any((root / name).exists() for name in ("rig.toml", "workspace.json", "episodes", "models")):
        raise EtudeError(f"{root} is not a workspace: it has no rig.toml, workspace.json, episodes or models.")
    return root


def check_choice(name: str, value: object, literal_type: object) -> None:
    """Raise `EtudeError` unless `value`, that of the parameter `name`, is a value of `literal_type`."""
    if value not in (choices := get_args(literal_type)):
        raise EtudeError(f"{name} is {value!r}; allowed: {', '.join(map(repr, choices))}.")
