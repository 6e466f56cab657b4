"""Messages for the controller's alarms and RMI's errors, each with its fix."""

import re

ESTOP_MESSAGE = "An emergency stop is pressed; release it when the cell is safe"
PENDANT_ENABLED_MESSAGE = "The teach pendant is enabled; switch it off, and turn the mode key to AUTO"
_RATE_LIMIT_TEMPLATE = (
    "A joint was told to exceed its {}; lower cell.{} in rig.toml, and check the payload on the pendant"
)
_LOST_COMMANDS_MESSAGE = (
    "Commands were lost or came out of order; use a direct cable, and let nothing else talk to the controller"
)
_ABORT_INSTRUCTION = "press FCTN and ABORT (ALL) on the pendant"

ALARM_MESSAGES = {
    "SRVO-001": ESTOP_MESSAGE,
    "SRVO-002": ESTOP_MESSAGE,
    "SRVO-003": PENDANT_ENABLED_MESSAGE,
    "SRVO-004": "The fence is open; leave the cell and close it",
    "SRVO-007": ESTOP_MESSAGE,
    "SRVO-050": "The arm hit something; jog it clear with the pendant, and make the box smaller",
    "MOTN-017": "A joint reached the controller's own limit; make the box smaller",
    "MOTN-600": _LOST_COMMANDS_MESSAGE,
    "MOTN-603": "A command came late; use a direct cable, and give Etude real-time priority, as `etude doctor` says",
    "MOTN-604": _LOST_COMMANDS_MESSAGE,
    "MOTN-607": "The controller does not support this version of Stream Motion; try the other fanuc.dialect",
    "MOTN-609": _RATE_LIMIT_TEMPLATE.format("speed", "joint_speed_deg_s"),
    "MOTN-610": _RATE_LIMIT_TEMPLATE.format("acceleration", "joint_acceleration_deg_s2"),
    "MOTN-611": _RATE_LIMIT_TEMPLATE.format("jerk", "joint_jerk_deg_s3"),
    "MOTN-615": "Brake control is on; set every $PARAM_GROUP[1].$SV_OFF_ENB to FALSE, and restart the controller",
    "MOTN-623": "The resume offset is on; disable it on the pendant",
    "MOTN-625": "The first command was far from the arm, which must stand still when a fault is cleared",
}

RMI_ERROR_MESSAGES = {
    7004: f"Its program is in use; {_ABORT_INSTRUCTION}",
    7015: "RMI_MOVE is the program selected on the pendant; select any other",
    2556934: f"The controller cannot run a program; switch the pendant off, and {_ABORT_INSTRUCTION}",
    2556935: "The servos are off; release every emergency stop, and close the fence",
    2556936: f"The controller cannot run a program; switch the pendant off, and {_ABORT_INSTRUCTION}",
    2556937: f"RMI's program is not running; {_ABORT_INSTRUCTION}",
    2556940: "The controller cannot be reset; resolve the alarm that the pendant shows",
    2556941: "The controller's software lacks this command; for a gripper, wire it to DO outputs",
    2556943: f"The controller is busy with something else; {_ABORT_INSTRUCTION}",
    2556944: "The controller must be switched off and on",
    2556952: "The controller is on HOLD; release it",
    2556954: "Another program is connected to RMI; stop it, or restart the controller",
    2556964: "The controller cannot reach that position; make the box smaller",
    2556966: "The controller has no such output; check fanuc.close_output and fanuc.open_output in rig.toml",
    2556971: "The controller is in single-step mode; press STEP on the pendant",
    2556981: "The controller has no such program; check fanuc.program in rig.toml",
}


def format_alarm(alarm_report: str) -> str:
    """Return the message for the first alarm code in `alarm_report`, or quote the report if the code is unknown."""
    code = next(iter(re.findall(r"[A-Z]{3,4}-\d{3}", alarm_report)), None)
    if code in ALARM_MESSAGES:
        return f"{ALARM_MESSAGES[code]} ({code})."
    return f"The controller has an alarm ({' '.join(alarm_report.split()) or 'unnamed'}); see the pendant for its fix."


def format_rmi_error(request_name: str, error_id: int) -> str:
    """Return the message for `error_id`, which the controller returned for `request_name`."""
    message = RMI_ERROR_MESSAGES.get(error_id, "The controller refused; see the pendant")
    return f"{message} ({request_name}, error {error_id})."
