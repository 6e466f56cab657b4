"""The `[arm]`, `[leader]` and `[joints]` tables of a plugin rig."""

import math
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from etude_core.config.rigs.value_types import PluginOptions, StringSetting
from etude_core.config.toml_settings import ConfigError

JointLimitSetting = Annotated[tuple[float, float, float], Meta(description="[lowest, highest, speed limit per second]")]
MAX_JOINT_RANGES_PER_S = 4  # the highest speed limit allowed, in full joint ranges per second


class PluginSettings(Struct, frozen=True):
    """`[arm]` or `[leader]`: a class or a LeRobot device type, and its constructor's options."""

    source: StringSetting
    options: PluginOptions = {}


def validate_plugin_settings(arm: PluginSettings, joints: Mapping[str, JointLimitSetting], camera_count: int) -> None:
    """Raise `ConfigError` if a required table is missing, or if a joint's range or speed is invalid."""
    if not (arm.source and joints and camera_count):
        raise ConfigError("a plugin rig needs [arm], [joints] and at least one [cameras.NAME]")
    for name, (low, high, speed) in joints.items():
        if not (low < high and 0 < speed <= MAX_JOINT_RANGES_PER_S * (high - low) < math.inf):
            raise ConfigError(
                f"joints.{name} is {[low, high, speed]}; allowed: [lowest, highest, speed limit per second], "
                f"with a speed above 0 and of at most {MAX_JOINT_RANGES_PER_S} ranges per second"
            )
