"""Selects a workspace's frozen encoders from the `features` section of the training config."""

from pathlib import Path

from msgspec.structs import replace

from etude_core.config.training_config import FeatureEncoderConfig
from etude_core.errors import EtudeError
from etude_core.schema.encoder_spec import EncoderSpec, PretrainedModelSpec
from etude_core.storage.workspace import Workspace


def _resolve_model(key: str, name: str, current: PretrainedModelSpec, workspace_root: Path) -> PretrainedModelSpec:
    """Return the model `name`: a directory, relative to the workspace or the working directory, or else a hub name.

    An empty name, or that of `current`, selects `current` with its revision.
    """
    if name in ("", current.name):
        return current
    path = Path(name).expanduser()
    for directory in (workspace_root / path, path):
        if directory.is_dir():
            resolved_name = str(directory.resolve())
            if not (directory / "config.json").is_file():
                raise EtudeError(f"features.{key} is {name!r}, but {resolved_name} has no config.json.")
            return current if resolved_name == current.name else PretrainedModelSpec(resolved_name)
    if path.is_absolute() or name.startswith("."):
        raise EtudeError(f"features.{key} is {name!r}, which is not a directory.")
    return PretrainedModelSpec(name)


def _apply_features(spec: EncoderSpec, features: FeatureEncoderConfig, workspace_root: Path) -> EncoderSpec:
    return replace(
        spec,
        image=_resolve_model("image_model", features.image_model, spec.image, workspace_root),
        text=_resolve_model("text_model", features.text_model, spec.text, workspace_root),
        size=features.image_size_px or spec.size,
        layers=features.layers or spec.layers,
    )


def _get_feature_values(spec: EncoderSpec) -> dict[str, str | int]:
    return {
        "image_model": spec.image.name,
        "text_model": spec.text.name,
        "image_size_px": spec.size,
        "layers": spec.layers,
    }


def select_encoder_spec(
    workspace: Workspace, default: EncoderSpec, features: FeatureEncoderConfig, download_weights: bool
) -> EncoderSpec:
    """Return the workspace's encoder, after pinning `default` with the values of `features` if it has none.

    Raises `EtudeError` if a value of `features` differs from the pinned one. The download precedes the pinning, so
    that a misspelled model name is not pinned.
    """
    requested = _apply_features(workspace.get_encoder_spec(default), features, workspace.root)
    pinned_values = _get_feature_values(workspace.get_encoder_spec(requested))
    for key, value in _get_feature_values(requested).items():
        if value != pinned_values[key]:
            raise EtudeError(
                f"features.{key} is {value!r}, but {workspace.root} is pinned to {pinned_values[key]!r}; "
                "remove the setting, or use a new workspace."
            )
    if download_weights:
        requested.download_weights(workspace.cache_directory)
    return workspace.pin_encoder_spec(requested)
