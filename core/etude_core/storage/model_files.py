"""Detects missing and damaged files of a trained model."""

from pathlib import Path

from etude_core.errors import DamagedFileError, emit_warning
from etude_core.storage.safetensors_io import find_tensor_damage
from etude_core.storage.workspace import Workspace


def _is_lost(path: Path) -> bool:
    """Return whether the model `path` is missing although its training left a checkpoint."""
    return not path.exists() and path.with_suffix(".training.safetensors").exists()


def has_optional_model(path: Path) -> bool:
    """Return whether `path`, a model that only some rewards have, exists. Raise `DamagedFileError` if it is lost."""
    if _is_lost(path):
        raise DamagedFileError(f"{path} is missing; run `etude train` to rebuild it.")
    return path.exists()


def prepare_training(workspace: Workspace, model: str) -> bool:
    """Give each damaged file of `model` the suffix `.damaged`, and return whether the model must be trained."""
    model_path = workspace.get_model_path(model)
    optional_paths = (workspace.get_value_model_path(model), workspace.get_arm_segmenter_path(model))
    is_training_needed = not model_path.exists() or any(map(_is_lost, optional_paths))
    for path in (model_path, *optional_paths):
        if path.exists() and find_tensor_damage(path):
            emit_warning(f"{path} is damaged, so it is rebuilt.")
            path.replace(path.with_name(f"{path.name}.damaged"))
            is_training_needed = True
    return is_training_needed
