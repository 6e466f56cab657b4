"""The `[limits]` and `[arms.NAME]` tables of a Koch rig."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from etude_core.config.rigs.value_types import Coordinate, StringSetting
from etude_core.config.toml_settings import ConfigError, require_distinct_devices

ServoSpeedDegS = Annotated[float, Meta(ge=10, le=300)]
ClearanceMm = Annotated[float, Meta(ge=0, le=200)]


class LimitSettings(Struct, frozen=True):
    """`[limits]`: the speeds, clearances and servo temperature that the arms must stay within."""

    speed_deg_s: ServoSpeedDegS = 120
    gripper_speed_deg_s: ServoSpeedDegS = 200
    table_clearance_mm: ClearanceMm = 2
    arm_gap_mm: ClearanceMm = 10
    temperature_c: Annotated[int, Meta(ge=40, le=70)] = 65


class ArmSettings(Struct, frozen=True):
    """`[arms.NAME]`: the serial ports, calibration files and base pose of a follower and its optional leader."""

    follower: StringSetting
    base: Annotated[tuple[Coordinate, Coordinate, Coordinate], Meta(description="[x in mm, y in mm, turn in degrees]")]
    leader: StringSetting = ""
    follower_calibration: StringSetting = ""
    leader_calibration: StringSetting = ""


def validate_koch_settings(arms: Mapping[str, ArmSettings], camera_count: int) -> None:
    """Raise `ConfigError` unless there are one or two arms, a camera, and a leader for every arm or for none."""
    if not (1 <= len(arms) <= 2 and camera_count):
        raise ConfigError("a koch rig needs one or two [arms.NAME] tables and at least one [cameras.NAME]")
    if len({bool(arm.leader) for arm in arms.values()}) > 1:
        raise ConfigError("arms.*.leader must be set for both arms or for neither")
    if len({arm.base[:2] for arm in arms.values()}) < len(arms):
        raise ConfigError("arms.*.base is the same position for both arms; measure each one")
    require_distinct_devices(
        {f"arms.{name}.{role}": getattr(arm, role) for name, arm in arms.items() for role in ("follower", "leader")}
    )
