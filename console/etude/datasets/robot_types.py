"""Relates Etude's robots to LeRobot's `robot_type` values and joint names."""

import re

from etude_core.config.rig_config import load_rig_config
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.workspace import Workspace

# Robots of one family share their links and joint zeros. A pattern starts at a word of the lowercase type.
_FAMILY_PATTERNS = {
    "koch": r"koch",
    "so": r"so ?(arm ?)?10[01]|so (follower|leader)|lekiwi|xlerobot",
    "franka": r"franka|panda|fr3|droid",
    "trossen": r"aloha|viperx|widowx|trossen",
    "ur": r"ur ?\d+",
    "flexiv": r"flexiv|rizon",
    "fanuc": r"fanuc|crx",
    "unitree": r"unitree|g1\b|h1\b",
    "kuka": r"kuka|iiwa",
    "kinova": r"kinova|jaco",
    "sawyer": r"sawyer|metaworld",
    "omx": r"omx|open ?manipulator",
} | {name: name for name in ("moss", "xarm", "piper", "openarm", "reachy", "stretch", "gr1", "hope", "arx", "yam")}


def get_robot_family(robot_type: str) -> str | None:
    """Return the family of `robot_type`, or None if the type is unfamiliar."""
    words = re.sub(r"[\W_]+", " ", robot_type.lower())
    return next((family for family, pattern in _FAMILY_PATTERNS.items() if re.search(rf"\b({pattern})", words)), None)


def _has_one_koch_arm(spec: RobotSpec) -> bool:
    names = spec.action_space.names
    return spec.kind == "koch" and sum(name.endswith("gripper") for name in names) == 1


def get_robot_type(workspace: Workspace, spec: RobotSpec) -> str:
    """Return LeRobot's `robot_type` for `spec`, a robot of `workspace`."""
    if spec.kind == "koch":
        return "koch_follower" if _has_one_koch_arm(spec) else "bi_koch_follower"
    if spec.kind == "plugin" and workspace.rig_config_path.exists():
        source = load_rig_config(workspace.rig_config_path).arm.source
        if source.isidentifier():  # a LeRobot device type, and not the path of a class
            return source
    return spec.kind


def get_lerobot_names(spec: RobotSpec, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the state or action `names` of `spec` as LeRobot names them. A single Koch arm has no prefix."""
    if _has_one_koch_arm(spec):
        prefix = next(name for name in spec.action_space.names if name.endswith("gripper")).removesuffix("gripper")
        names = tuple(name.removeprefix(prefix) for name in names)
    suffix = ".pos" if spec.kind in ("koch", "plugin") else ""
    return tuple(name.removesuffix(suffix) + suffix for name in names)
