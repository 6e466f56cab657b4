"""Resolves a `TrainingConfig` from the defaults, a preset, `training.toml` and `--set`, and saves it with a run."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from etude_core.config.toml_settings import ConfigError, convert_settings, read_toml
from etude_core.config.training_config import FORMAT_VERSION, PerceptionEncoder, Preset, TrainingConfig
from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import write_atomically

FILENAME = "training.toml"

_LARGE_PRESET = {
    "preset": "large",
    "perception": {
        "backbone": "timm/resnet18.a1_in1k",
        "image_size_px": 224,
        "updates": 1500,
        "online_updates": 200,
        "batch_size": 128,
        "learning_rate": 0.002,
    },
    "policy": {"hidden_dim": 256, "num_critics": 10},
    "sac": {"utd_ratio": 8, "batch_size": 256},
}
# A task with no demonstration must search for a first success, and then learn fast from a few.
_LAYOUT_ENCODER_DEFAULTS = {
    "perception": {"encoder": "layout"},
    "policy": {"freeze_idle_axes": False},
    "iql": {"learning_rate": 1e-3, "final_learning_rate_fraction": 1.0, "weight_decay": 0.0},
    "reward": {"progress_weight": 1.0},
    "sac": {
        "gamma": 0.95,
        "initial_temperature": 0.01,
        "target_entropy_per_axis": -0.5,
        "bc_loss_weight": 1.0,
        "initial_bc_factor": 1.0,
        "n_step": 6,
        "actor_dropout": 0.0,
        "actor_learning_rate": 1e-3,
        "pose_perturbation_std": 0.5,
    },
    "exploration": {"min_scale": 0.5, "max_scale": 2.0, "gripper_scale": 1.0},
}
# The sections and keys that determine the pretrained models. Practice cannot change them.
_PRETRAINING_KEYS = ("preset", "decision_period_s", "perception", "policy", "iql", "features", "reward.updates")


def get_default_config(preset: Preset = "small", encoder: PerceptionEncoder = "keypoints") -> TrainingConfig:
    """Return the defaults for `preset` and `encoder`."""
    config = convert_settings(_LARGE_PRESET, TrainingConfig) if preset == "large" else TrainingConfig()
    return convert_settings(_LAYOUT_ENCODER_DEFAULTS if encoder == "layout" else {}, TrainingConfig, base=config)


def _flatten_table(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of the nested `table` by their dotted keys."""
    values: dict[str, Any] = {}
    for name, value in table.items():
        values |= _flatten_table(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return values


def _nest_value(key: str, value: object) -> dict[str, Any]:
    name, _, rest = key.partition(".")
    return {name: _nest_value(rest, value) if rest else value}


def _parse_assignment(assignment: str) -> dict[str, Any]:
    """Parse `KEY=VALUE` to a nested table. A value that is not TOML is text, so `preset=large` needs no quotes."""
    key, separator, text = map(str.strip, assignment.partition("="))
    if not key or not separator:
        raise EtudeError(f"--set is {assignment!r}; expected KEY=VALUE, such as sac.utd_ratio=8.")
    try:
        return _nest_value(key, tomllib.loads(f"value = {text}")["value"])
    except tomllib.TOMLDecodeError:
        return _nest_value(key, text)


def _is_pretraining_key(key: str) -> bool:
    is_online_perception_key = key == "perception.online_updates"
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in _PRETRAINING_KEYS) and not is_online_perception_key


def list_changed_values(config: TrainingConfig, base: TrainingConfig, pretraining_only: bool = False) -> dict[str, Any]:
    """Return the values of `config` that differ from those of `base`, by their dotted keys."""
    values = _flatten_table(msgspec.to_builtins(config))
    base_values = _flatten_table(msgspec.to_builtins(base))
    changes = {key: value for key, value in values.items() if value != base_values.get(key)}
    return {key: value for key, value in changes.items() if _is_pretraining_key(key) or not pretraining_only}


def apply_values(config: TrainingConfig, values: dict[str, Any]) -> TrainingConfig:
    """Return `config` with `values`, which are given by their dotted keys."""
    for key, value in values.items():
        config = convert_settings(_nest_value(key, value), TrainingConfig, base=config)
    return config


def _apply_table(config: TrainingConfig, table: dict[str, Any], source: object) -> TrainingConfig:
    try:
        config = convert_settings(table, TrainingConfig, base=config)
        for camera, (left, top, right, bottom) in config.perception.crops.items():
            if min(right - left, bottom - top) < 0.05:
                box = [left, top, right, bottom]
                raise ConfigError(f"perception.crops.{camera} is {box}; its width and height must be at least 0.05")
    except ConfigError as error:
        raise EtudeError(f"{source}: {error}.") from error
    return config


def _read_table(path: Path) -> dict[str, Any]:
    table = read_toml(path, FORMAT_VERSION) if path.exists() else {}
    return {key: value for key, value in table.items() if key.lower() != "format"}


@dataclass(frozen=True)
class TrainingSettings:
    """The user's overrides: a workspace's `training.toml`, and then each `--set KEY=VALUE`."""

    path: Path
    file_table: dict[str, Any]
    assignments: tuple[dict[str, Any], ...]

    @classmethod
    def load(cls, workspace_root: Path, assignments: Iterable[str] = ()) -> Self:
        """Read the overrides, and raise `EtudeError` for an unknown key or an invalid value."""
        path = workspace_root / FILENAME
        settings = cls(path, _read_table(path), tuple(map(_parse_assignment, assignments)))
        settings.resolve_config("cpu")
        return settings

    def _apply_assignments(self, config: TrainingConfig) -> TrainingConfig:
        for table in self.assignments:
            config = _apply_table(config, table, "--set")
        return config

    def _apply_overrides(self, config: TrainingConfig) -> TrainingConfig:
        return self._apply_assignments(_apply_table(config, self.file_table, self.path))

    def resolve_config(self, device: str, encoder: PerceptionEncoder = "keypoints") -> TrainingConfig:
        """Return the config for pretraining. Without an override, `device` selects the preset, and `encoder` holds."""
        choices = self._apply_overrides(get_default_config("large" if device == "cuda" else "small", encoder))
        return self._apply_overrides(get_default_config(choices.preset, choices.perception.encoder))

    def resolve_run_config(self, pretraining_config: TrainingConfig, run_directory: Path) -> TrainingConfig:
        """Return the config for practice: the one that is saved with the run, or else that of its pretraining.

        The overrides apply to it, except those of the keys that determine the pretrained models.
        """
        saved_path = run_directory / FILENAME
        config = _apply_table(pretraining_config, _read_table(saved_path), saved_path)
        config = _apply_table(config, self.file_table, self.path)
        changes = list_changed_values(config, pretraining_config)
        config = apply_values(
            pretraining_config, {key: changes[key] for key in changes if not _is_pretraining_key(key)}
        )
        config = self._apply_assignments(config)
        for key, value in list_changed_values(config, pretraining_config, pretraining_only=True).items():
            raise EtudeError(f"--set {key}={value} changes the pretrained policy; pass it to `etude train`.")
        return config


def save_run_config(config: TrainingConfig, run_directory: Path) -> None:
    """Write every value of `config` to the run's `training.toml`."""
    import tomlkit  # slow to import, and the robot process does not need it

    table = msgspec.json.decode(msgspec.json.encode(config))
    write_atomically(run_directory / FILENAME, tomlkit.dumps({"format": FORMAT_VERSION} | table).encode())
