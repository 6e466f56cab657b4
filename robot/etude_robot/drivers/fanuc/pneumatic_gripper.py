"""A pneumatic gripper on one or two of the controller's outputs."""

import contextlib
import math
import time

from etude_core.config.rigs.industrial import FanucSettings
from etude_core.errors import EtudeError
from etude_robot.drivers.fanuc.rmi_client import RmiClient, RmiReply, check_reply
from etude_robot.drivers.industrial.workcell import GRIP_CLOSED

GRIP_CLOSE_THRESHOLD = 0.6 * GRIP_CLOSED
GRIP_OPEN_THRESHOLD = 0.4 * GRIP_CLOSED
GRIP_UNKNOWN = 0.5 * GRIP_CLOSED  # between the thresholds, so that a gripper that already holds an object keeps it


class PneumaticGripper:
    """A two-state gripper. `grip` is 0 (open), `GRIP_CLOSED` or `GRIP_UNKNOWN`."""

    def __init__(self, settings: FanucSettings) -> None:
        self.grip = GRIP_UNKNOWN
        self._settings = settings
        self._last_switch_time = -math.inf

    def read(self, rmi: RmiClient) -> None:
        """Set `grip` from the valve's outputs. It stays unknown on older controllers, which cannot read an output."""
        settings = self._settings
        for port, grip in ((settings.close_output, GRIP_CLOSED), (settings.open_output, 0.0)):
            if not port:
                continue
            with contextlib.suppress(EtudeError):
                reply = rmi.call_command("FRC_ReadIOPort", PortType=settings.gripper.upper(), PortNumber=port)
                if reply["PortValue"]:
                    self.grip = grip
                elif not (settings.close_output and settings.open_output):
                    self.grip = GRIP_CLOSED - grip

    def set_target(self, rmi: RmiClient, grip: float) -> None:
        """Switch the valve if `grip` crosses a threshold and the dwell time has elapsed. Does not block."""
        settings = self._settings
        target_grip = GRIP_CLOSED if grip > GRIP_CLOSE_THRESHOLD else 0.0 if grip < GRIP_OPEN_THRESHOLD else self.grip
        if target_grip != self.grip and time.monotonic() - self._last_switch_time > settings.gripper_dwell_ms / 1000:
            self._last_switch_time = time.monotonic()
            on_port, off_port = (settings.close_output, settings.open_output)[:: 1 if target_grip else -1]
            self._write_outputs(
                rmi, [(port, value) for port, value in ((off_port, 0), (on_port, 1)) if port], target_grip
            )

    def _write_outputs(self, rmi: RmiClient, writes: list[tuple[int, int]], grip: float) -> None:
        """Write each (port, value) only after the previous write succeeds, so that both coils are never on."""
        (port, value), *remaining_writes = writes
        self._last_switch_time = math.inf

        def on_reply(reply: RmiReply) -> None:
            self._last_switch_time = time.monotonic()
            check_reply(reply)
            if remaining_writes:
                self._write_outputs(rmi, remaining_writes, grip)
            else:
                self.grip = grip

        if self._settings.gripper == "do":
            rmi.send_request("FRC_WriteDOUT", on_reply, PortNumber=port, PortValue="ON" if value else "OFF")
        else:
            rmi.send_request("FRC_WriteIOPort", on_reply, PortType="RO", PortNumber=port, PortValue=value)
