"""The options of a training, and their resolution against a workspace's settings and its previous training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from etude.training import runs
from etude.training.names import parse_reward_source
from etude.training.requests import DEFAULT_REWARD_SOURCE, get_reward_source
from etude_core.base_policy_resolver import resolve_base_policy
from etude_core.config.toml_settings import ConfigError
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import TrainingSettings, apply_values
from etude_core.errors import EtudeError
from etude_core.plugins.process import (
    PluginSpec,
    is_class_reference,
    resolve_class_reference,
    resolve_python_executable,
)
from etude_core.schema.base_policy_spec import BasePolicySpec, PolicyHead
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import RewardSource
from etude_core.transport.service import Device

TrainingPart = Literal["reward", "policy"]


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The flags of `etude train`. If `base`, `head` or `reward` is None, that of the previous training applies."""

    part: TrainingPart | None = None  # None trains both
    updates: int | None = None  # of the policy, or of the reward if `part` is "reward"
    assignments: Sequence[str] = ()  # each KEY=VALUE
    device: Device = "auto"
    head: PolicyHead | None = None
    base: str | None = None  # a LeRobot checkpoint, ws://HOST:PORT or FILE.py:Class
    base_inputs: Mapping[str, str] = field(default_factory=dict)  # the base's name for each camera, or for "state"
    base_timeout_s: float = 5
    reward: str | None = None  # a reward source, or a plugin as FILE.py:Class
    python: str = ""  # the interpreter of the checkpoint and the plugins; empty selects Etude's own


def resolve_policy_kind(options: TrainingOptions, workspace: Workspace) -> tuple[BasePolicySpec | None, PolicyHead]:
    """Return the base policy and the head to train.

    With neither option they are those of the previous training, so that more demonstrations never replace a base.
    """
    if options.base and options.head:
        raise EtudeError("--head is for Etude's own policy, so it cannot go with --base.")
    if options.base:
        input_mapping = {name.lower(): base_name for name, base_name in options.base_inputs.items()}
        base = resolve_base_policy(options.base, workspace.root, options.python, input_mapping, options.base_timeout_s)
        return base, "direct"
    if options.base_inputs:
        raise EtudeError("--input needs --base.")
    previous = None if options.head else runs.get_latest_pretraining(workspace)
    return (previous.base, previous.head) if previous else (None, options.head or "direct")


def resolve_reward_kind(options: TrainingOptions, workspace: Workspace) -> tuple[RewardSource, PluginSpec | None]:
    """Return the reward source, and the plugin that replaces the reward's models, if any."""
    if options.reward is None:
        previous = runs.get_latest_reward(workspace)
        return get_reward_source(previous), workspace.get_reward_plugin(previous) if previous else None
    if source := parse_reward_source(options.reward):
        return source, None
    if not is_class_reference(options.reward):
        raise EtudeError(
            f"--reward is {options.reward!r}; allowed: rewind, value, both, FILE.py:Class or module:Class."
        )
    class_reference = resolve_class_reference(options.reward, workspace.root)
    return DEFAULT_REWARD_SOURCE, PluginSpec(class_reference, resolve_python_executable(options.python))


def _sets_reward_updates(table: Mapping[str, object]) -> bool:
    sections = (section for name, section in table.items() if name.lower() == "reward" and isinstance(section, dict))
    return any(key.lower() == "updates" for section in sections for key in section)


def resolve_config(
    options: TrainingOptions,
    settings: TrainingSettings,
    device: str,
    has_image_instructions: bool,
    previous_reward_updates: int | None,
) -> TrainingConfig:
    """Return the config for a learner on `device`, with `options.updates` applied.

    `previous_reward_updates` is the update count of a reward to reuse. Only `--set reward.updates` overrides it.
    """
    config = settings.resolve_config(device, "layout" if has_image_instructions else "keypoints")
    if has_image_instructions and config.perception.encoder == "keypoints":
        raise EtudeError(
            "perception.encoder=keypoints cannot train on instructions with images; "
            "remove that setting, or set perception.encoder=layout."
        )
    is_assigned = any(map(_sets_reward_updates, settings.assignments))
    values = {}
    if options.updates is not None:
        values["reward.updates" if options.part == "reward" else "iql.updates"] = options.updates
    if previous_reward_updates and not is_assigned:
        values.setdefault("reward.updates", previous_reward_updates)
    if options.updates is not None and not is_assigned and not _sets_reward_updates(settings.file_table):
        values.setdefault("reward.updates", min(config.reward.updates, options.updates))
    try:
        return apply_values(config, values)
    except ConfigError as error:
        raise EtudeError(f"--updates: {error}.") from error
