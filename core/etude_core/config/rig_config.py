"""`rig.toml`: the arms, cameras, limits and keys of one workspace."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from etude_core.config.rigs.industrial import (
    FanucSettings,
    FlexivSettings,
    TeleopSettings,
    WorkcellSettings,
    validate_fanuc_settings,
    validate_flexiv_settings,
    validate_workcell_settings,
)
from etude_core.config.rigs.koch import ArmSettings, LimitSettings, validate_koch_settings
from etude_core.config.rigs.plugin import JointLimitSetting, PluginSettings, validate_plugin_settings
from etude_core.config.rigs.value_types import BooleanSetting, PluginOptions, StringSetting
from etude_core.config.toml_settings import ConfigError, convert_settings, read_toml, require_distinct_devices
from etude_core.errors import EtudeError

FORMAT_VERSION = 1
RigKind = Literal["koch", "fanuc", "flexiv", "plugin", "sim"]
KeyAction = Literal["go", "success", "failure", "discard", "undo", "hold", "takeover", "home", "freeze", "back", "quit"]


ImageSizePx = Annotated[int, Meta(ge=32, le=1920, multiple_of=2, description="an even number from 32 to 1920")]


class CameraSettings(Struct, frozen=True):
    """`[cameras.NAME]`: a camera's driver, device and video mode."""

    kind: Literal["opencv", "realsense", "emulated", "plugin"]
    source: StringSetting
    width: ImageSizePx = 640
    height: ImageSizePx = 480
    fps: Annotated[int, Meta(ge=25, le=120)] = 30
    options: PluginOptions = {}
    on_arm: BooleanSetting = False


class KeySettings(Struct, frozen=True):
    """`[keys]`: the bindings of the terminal, the global hotkeys and the pedal."""

    bell: BooleanSetting = False
    terminal: dict[KeyAction, StringSetting] = {}
    global_hotkeys: dict[KeyAction, StringSetting] = field(default_factory=dict, name="global")
    pedal_device: StringSetting = ""
    pedal: dict[KeyAction, StringSetting] = {}


class RigConfig(Struct, frozen=True):
    """The contents of `rig.toml`. Each field's name is a documented key."""

    kind: RigKind
    format: Annotated[int, Meta(ge=FORMAT_VERSION, le=FORMAT_VERSION, description=f"the number {FORMAT_VERSION}")] = (
        FORMAT_VERSION
    )
    rate_hz: Annotated[float, Meta(ge=10, le=60)] = 30
    time_limit_s: Annotated[float, Meta(ge=1, le=3600)] = 20
    policy_latency_ms: Annotated[float, Meta(ge=10, le=1000)] = 160
    drive_leaders: BooleanSetting = True
    task: StringSetting = "faucet-close"  # of a sim rig
    wrist_camera: BooleanSetting = False  # of a sim rig
    limits: LimitSettings = LimitSettings()
    arms: dict[str, ArmSettings] = {}
    cameras: dict[str, CameraSettings] = {}
    keys: KeySettings = field(default_factory=KeySettings)
    cell: WorkcellSettings = WorkcellSettings()
    fanuc: FanucSettings = FanucSettings()
    flexiv: FlexivSettings = FlexivSettings()
    teleop: TeleopSettings = TeleopSettings()
    python: StringSetting = ""  # the interpreter that runs plugins
    arm: PluginSettings = field(default_factory=lambda: PluginSettings(""))
    leader: PluginSettings = field(default_factory=lambda: PluginSettings(""))
    joints: dict[str, JointLimitSetting] = {}

    @property
    def is_simulated(self) -> bool:
        """Whether the scene resets itself, so that it has no home pose and no camera that could move."""
        return self.kind == "sim"

    @property
    def is_industrial(self) -> bool:
        """Whether the rig is a FANUC or Flexiv arm in a workcell."""
        return self.kind in ("fanuc", "flexiv")

    @property
    def requires_parking(self) -> bool:
        """Whether the arm has no brakes, and so must be parked before its torque is disabled."""
        return self.kind in ("koch", "plugin")

    @property
    def supports_keyboard_jog(self) -> bool:
        """Whether the terminal's keys can move the arm."""
        return not (self.arms or self.joints)


# Tables that only some kinds of rig read. Other kinds reject them, so that no limit is silently ignored.
_TABLES_BY_KIND: dict[RigKind, set[str]] = {
    "koch": {"limits", "arms"},
    "fanuc": {"cell", "teleop", "fanuc"},
    "flexiv": {"cell", "teleop", "flexiv"},
    "plugin": {"arm", "leader", "joints"},
    "sim": set(),
}


def _validate_kind(config: RigConfig, keys: Iterable[str]) -> None:
    """Raise `ConfigError` if one of the top-level `keys` belongs to another kind, or if the kind's tables conflict."""
    foreign_tables = set().union(*_TABLES_BY_KIND.values()) - _TABLES_BY_KIND[config.kind]
    for key in map(str.lower, keys):
        if key in foreign_tables:
            raise ConfigError(f"[{key}] does not apply to a {config.kind} rig")
    match config.kind:
        case "koch":
            validate_koch_settings(config.arms, len(config.cameras))
        case "plugin":
            validate_plugin_settings(config.arm, config.joints, len(config.cameras))
        case "fanuc" | "flexiv":
            validate_workcell_settings(config.cell, config.teleop)
            if not config.cameras:
                raise ConfigError(f"a {config.kind} rig needs at least one [cameras.NAME]")
            validate_fanuc_settings(config.fanuc, config.cell)
            validate_flexiv_settings(config.flexiv, config.cell)


def load_rig_config(path: Path) -> RigConfig:
    """Read and validate `path`. Raises `EtudeError` with the invalid key and its allowed values."""
    if not path.exists():
        raise EtudeError(f"{path.parent} has no rig.toml; run `etude init`, or pass --workspace.")
    try:
        table = read_toml(path, FORMAT_VERSION)
        config: RigConfig = convert_settings(table, RigConfig)
        _validate_kind(config, table)
        physical_cameras = {name: one for name, one in config.cameras.items() if one.kind in ("opencv", "realsense")}
        require_distinct_devices({f"cameras.{name}.source": one.source for name, one in physical_cameras.items()})
    except ConfigError as error:
        raise EtudeError(f"{path}: {error}.") from error
    return config
