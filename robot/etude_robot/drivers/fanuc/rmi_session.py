"""The uses of RMI other than motion: start-up, reset, alarms and the gripper."""

import contextlib
import ipaddress
import time

from etude_core.config.rigs.industrial import FanucSettings
from etude_core.errors import EtudeError
from etude_robot.drivers.fanuc.alarms import PENDANT_ENABLED_MESSAGE, format_alarm
from etude_robot.drivers.fanuc.pneumatic_gripper import PneumaticGripper
from etude_robot.drivers.fanuc.rmi_client import REPLY_TIMEOUT_S, RmiClient, RmiReply, check_reply

STATUS_POLL_INTERVAL_S = 0.1


def require_address(settings: FanucSettings) -> None:
    """Raise `EtudeError` unless `settings.address` is an IPv4 address."""
    try:
        ipaddress.IPv4Address(settings.address)
    except ValueError:
        raise EtudeError(
            f"rig.toml: fanuc.address is {settings.address!r}; set it to the controller's, such as 192.168.1.100."
        ) from None


class RmiSession:
    """Monitors a controller's alarms, and operates its program and its gripper."""

    def __init__(self, settings: FanucSettings) -> None:
        uses_fanuc_stream = (settings.dialect, settings.motion) == ("fanuc", "stream")
        self.rmi = RmiClient(settings, "FRC_Connect_STMO" if uses_fanuc_stream else "FRC_Connect")
        self._gripper = PneumaticGripper(settings) if settings.gripper != "none" else None
        self._alarm: str | None = None
        self._request_error: str | None = None  # persists until the next connection
        self._next_poll_time: float | None = 0.0  # None while a poll is in flight
        self._is_program_started = False
        if self._gripper:
            self._gripper.read(self.rmi)
        self._read_status()

    @property
    def fault(self) -> str | None:
        """The active alarm or the first failed request, or None."""
        return self._alarm or self._request_error

    @property
    def grip(self) -> float | None:
        """The gripper's state from 0 (open) to 100, or None with no gripper."""
        return self._gripper.grip if self._gripper else None

    def set_grip_target(self, grip: float) -> None:
        """Open or close any gripper according to `grip`, without blocking."""
        if self._gripper:
            with contextlib.suppress(OSError):  # `poll_messages` reports the same error
                self._gripper.set_target(self.rmi, grip)

    def poll_messages(self, timeout_s: float = 0.0) -> None:
        """Poll the status and dispatch replies.

        Errors set `fault` and are not raised, since the stream must continue while the arm brakes.
        """
        try:
            if self._next_poll_time is not None and time.monotonic() > self._next_poll_time:
                self._request_status()
            self.rmi.poll_messages(timeout_s)
        except EtudeError as error:
            self._request_error = self._request_error or str(error)
        except OSError as error:
            self._request_error = (
                self._request_error or f"The RMI connection failed ({error.strerror}); check the cable."
            )

    def prepare_controller(self, clear_faults: bool) -> None:
        """Raise `EtudeError` unless the controller is ready to move.

        It is reset only with `clear_faults`, which requires the operator's confirmation.
        """
        if clear_faults:
            self.rmi.call_command("FRC_Reset")
            deadline = time.monotonic() + REPLY_TIMEOUT_S / 2  # the servos take a moment to come on
            while not self._read_status()["ServoReady"] and time.monotonic() < deadline:
                time.sleep(STATUS_POLL_INTERVAL_S)
        self._read_status()
        if self.fault:
            raise EtudeError(self.fault)

    def start_program(self, require_full_override: bool = False) -> None:
        """Start the RMI program, which waits for instructions. Any running program is aborted first."""
        status = self._read_status()
        if require_full_override and status.get("Override", 100) != 100:
            raise EtudeError(f"The speed override is {status['Override']}%, and Stream Motion needs 100%; set it.")
        if status["RMIMotionStatus"] or status["ProgramStatus"]:
            self.abort_program()
        self.rmi.call_command("FRC_Initialize", GroupMask=1)
        self._is_program_started = True

    def close(self) -> None:
        """Abort the program if this session started it, and disconnect."""
        if self._is_program_started:
            self.abort_program()
        self.rmi.close()

    def abort_program(self) -> None:
        """Abort the running program, if any."""
        with contextlib.suppress(EtudeError, OSError):  # the controller rejects it if no program is running
            self.rmi.call_command("FRC_Abort")

    def _read_status(self) -> RmiReply:
        status = self.rmi.call_command("FRC_GetStatus")
        self._update_alarm(status, {} if status["ServoReady"] else self.rmi.call_command("FRC_ReadError"))
        return status

    def _update_alarm(self, status: RmiReply, error: RmiReply) -> None:
        alarm = None if status["ServoReady"] else format_alarm(error.get("ErrorData", ""))
        self._alarm = f"{PENDANT_ENABLED_MESSAGE}." if status["TPMode"] else alarm
        self._next_poll_time = time.monotonic() + STATUS_POLL_INTERVAL_S

    def _request_status(self) -> None:
        def on_status(status: RmiReply) -> None:
            if check_reply(status)["ServoReady"]:
                self._update_alarm(status, {})
            else:
                self.rmi.send_request("FRC_ReadError", lambda error: self._update_alarm(status, error))

        self._next_poll_time = None
        self.rmi.send_request("FRC_GetStatus", on_status)
