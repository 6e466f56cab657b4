"""The `[cell]`, `[teleop]`, `[fanuc]` and `[flexiv]` tables of an industrial rig."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from etude_core.config.rigs.value_types import BooleanSetting, Coordinate, StringSetting
from etude_core.config.toml_settings import ConfigError

Port = Annotated[int, Meta(ge=0, le=65535)]
CoordinateRange = Annotated[tuple[Coordinate, Coordinate] | None, Meta(description="[lowest, highest] in mm")]
AngularSpeedDegS = Annotated[float, Meta(ge=10, le=120)]
ForceN = Annotated[float, Meta(ge=5, le=100)]
MIN_RANGE_MM = 20


class WorkcellSettings(Struct, frozen=True):
    """`[cell]`: the tool offset in the flange frame, the box in the world frame, and the motion limits."""

    x_mm: CoordinateRange = None
    y_mm: CoordinateRange = None
    z_mm: CoordinateRange = None
    tool_mm: Annotated[tuple[Coordinate, Coordinate, Coordinate] | None, Meta(description="[x, y, z] in mm")] = None
    fenced: BooleanSetting = False
    actions: Literal["cartesian", "joints"] = "cartesian"
    tool_speed_mm_s: Annotated[float, Meta(ge=10, le=500)] = 150
    turn_speed_deg_s: AngularSpeedDegS = 30
    joint_speed_deg_s: AngularSpeedDegS = 30
    joint_acceleration_deg_s2: Annotated[float, Meta(ge=100, le=1000)] = 200
    joint_jerk_deg_s3: Annotated[float, Meta(ge=500, le=10000)] = 2000
    tilt_deg: Annotated[float, Meta(ge=1, le=80)] = 30
    turn_deg: Annotated[float, Meta(ge=1, le=170)] = 90


class FanucSettings(Struct, frozen=True):
    """`[fanuc]`: the controller's address, its motion interface and the gripper's outputs."""

    address: StringSetting = ""
    dialect: Literal["fanuc", "classic"] = "fanuc"
    motion: Literal["stream", "rmi"] = "stream"
    program: StringSetting = "STREAM_MOTN"
    stream_port: Port = 60015
    rmi_port: Port = 16001  # 0 for a controller without RMI
    j3: Literal["dialect", "horizon", "link"] = "dialect"
    gripper: Literal["none", "ro", "do"] = "none"
    close_output: Port = 0
    open_output: Port = 0
    gripper_dwell_ms: Annotated[float, Meta(ge=0, le=5000)] = 300


class FlexivSettings(Struct, frozen=True):
    """`[flexiv]`: the arm's serial number, its control mode, its force limit and its gripper."""

    serial: StringSetting = ""
    interface: StringSetting = ""
    emulator: StringSetting = ""
    control: Literal["impedance", "position", "cartesian"] = "impedance"
    stiffness: Annotated[float, Meta(ge=0.1, le=1)] = 0.5
    force_n: ForceN = 30
    gripper: StringSetting = ""
    grip_force_n: ForceN = 20


class TeleopSettings(Struct, frozen=True):
    """`[teleop]`: the input device, and its rotation about the world's z axis."""

    device: Literal["keys", "spacemouse", "gamepad"] = "keys"
    source: StringSetting = ""
    turn_deg: Annotated[float, Meta(ge=-180, le=180)] = 0
    step_mm: Annotated[float, Meta(ge=0.1, le=20)] = 5


def validate_workcell_settings(cell: WorkcellSettings, teleop: TeleopSettings) -> None:
    """Raise `ConfigError` if a side of the box is too short, or if an input device has no source."""
    for key, bounds_mm in (("x_mm", cell.x_mm), ("y_mm", cell.y_mm), ("z_mm", cell.z_mm)):
        if bounds_mm and bounds_mm[1] - bounds_mm[0] < MIN_RANGE_MM:
            raise ConfigError(
                f"cell.{key} is {list(bounds_mm)}; allowed: [lowest, highest] in mm, {MIN_RANGE_MM} or more apart"
            )
    if teleop.device != "keys" and not teleop.source:
        raise ConfigError("teleop.source is missing")


def validate_fanuc_settings(fanuc: FanucSettings, cell: WorkcellSettings) -> None:
    """Raise `ConfigError` if the motion interface or the gripper conflicts with another setting."""
    if fanuc.motion == "rmi" and not fanuc.rmi_port:
        raise ConfigError('fanuc.motion "rmi" needs fanuc.rmi_port')
    if fanuc.motion == "rmi" and cell.tool_speed_mm_s < 100:
        raise ConfigError('fanuc.motion "rmi" cannot keep to a cell.tool_speed_mm_s under 100')
    if fanuc.gripper != "none" and not fanuc.rmi_port:
        raise ConfigError("fanuc.gripper needs fanuc.rmi_port")
    if fanuc.gripper != "none" and fanuc.close_output == fanuc.open_output:
        raise ConfigError("fanuc.gripper needs close_output, open_output or both, and they must differ")


def validate_flexiv_settings(flexiv: FlexivSettings, cell: WorkcellSettings) -> None:
    """Raise `ConfigError` if Cartesian control is combined with joint actions."""
    if flexiv.control == "cartesian" and cell.actions != "cartesian":
        raise ConfigError('flexiv.control "cartesian" needs cell.actions the same')
