"""Resolves the `--base` argument to a `BasePolicySpec`."""

from pathlib import Path

from etude_core.errors import EtudeError
from etude_core.plugins.process import is_class_reference, resolve_class_reference, resolve_python_executable
from etude_core.schema.base_policy_spec import BasePolicySpec, compute_checkpoint_fingerprint
from etude_core.storage.huggingface_hub_io import resolve_path_or_download

_CHECKPOINT_SUBDIRECTORIES = ("", "pretrained_model", "checkpoints/last/pretrained_model")


def resolve_base_policy(
    source: str, workspace: Path, python: str, input_mapping: dict[str, str], timeout_s: float
) -> BasePolicySpec:
    """Return the spec of the base policy at `source`.

    `source` is an openpi server's URL, a plugin's class reference, or a LeRobot checkpoint's directory or repository
    on the Hugging Face hub. `python` is the executable that runs a plugin or a checkpoint; "" selects Etude's own.
    """
    if source.lower().startswith(("ws://", "wss://")):
        return BasePolicySpec(kind="openpi", source=source, input_mapping=input_mapping, timeout_s=timeout_s)
    if "://" in source:
        raise EtudeError(f"{source} is not an openpi server's address, which is like ws://HOST:8000.")
    if is_class_reference(source):
        return BasePolicySpec(
            kind="plugin",
            source=resolve_class_reference(source, workspace),
            python=resolve_python_executable(python),
            input_mapping=input_mapping,
            timeout_s=timeout_s,
        )
    directory = resolve_path_or_download(source, "model")
    for subdirectory in _CHECKPOINT_SUBDIRECTORIES:
        checkpoint = (directory / subdirectory).resolve()
        if (checkpoint / "config.json").exists():
            return BasePolicySpec(
                kind="lerobot",
                source=str(checkpoint),
                python=resolve_python_executable(python),
                input_mapping=input_mapping,
                timeout_s=timeout_s,
                weights_fingerprint=compute_checkpoint_fingerprint(checkpoint),
            )
    raise EtudeError(f"{directory} is not a LeRobot checkpoint: it has no config.json.")
