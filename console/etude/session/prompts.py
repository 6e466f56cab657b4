"""The text of the operator's prompts."""

from etude_core.config.rig_config import RigConfig
from etude_core.schema.episode_records import ControlMode

JOG_HELP_TEXT = "Arrows, w and x move the arm; c and o close and open the gripper"


def _format_driving_help(rig: RigConfig) -> str:
    if rig.teleop.device != "keys":
        return f"You are driving, while you hold the {rig.teleop.device}'s left button"
    if not rig.supports_keyboard_jog:
        return "You are driving"
    return f"{JOG_HELP_TEXT}; 1 to 6 turn it" if rig.is_industrial else JOG_HELP_TEXT


def format_teleoperation_prompt(rig: RigConfig, home_key: str) -> str:
    """Return the prompt of unrecorded teleoperation."""
    if rig.is_simulated:
        return JOG_HELP_TEXT
    prompt = f"Move to the pose that episodes start from, and press {home_key}"
    return f"{prompt}. {_format_driving_help(rig)}" if rig.supports_keyboard_jog else prompt


def format_episode_prompt(rig: RigConfig, mode: ControlMode, start_key: str, is_detector_unsure: bool) -> str:
    """Return the prompt for the robot's `mode` during an episode, or an empty string if that mode has none."""
    prompts: dict[ControlMode, str] = {
        "running": "The policy is driving",
        "operator": _format_driving_help(rig),
        "holding": f"HELD: press {start_key.capitalize()} to go on, or label the episode",
        "awaiting_label": "Label the episode; the detector is unsure" if is_detector_unsure else "Label the episode",
        "fault": "FAULT: label the episode, and mend the cause",
    }
    return prompts.get(mode, "")


def format_start_prompt(start_key: str, purpose: str, has_robot_exited: bool, is_fault_clearable: bool) -> str:
    """Return the prompt that names what `start_key` does next, which is `purpose` once the robot is operational."""
    if has_robot_exited:
        purpose = "revive the robot"
    elif is_fault_clearable:
        purpose = "clear the fault"
    return f"Press {start_key.capitalize()} to {purpose}"
