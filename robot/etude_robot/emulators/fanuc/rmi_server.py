"""The emulated controller's Remote Motion Interface (RMI)."""

import math
from collections import deque
from typing import Any

import numpy as np

from etude_robot.drivers.fanuc.j3_coupling import from_controller_angles, to_controller_angles
from etude_robot.drivers.industrial.kinematic_models import LR_MATE
from etude_robot.emulators.fanuc.controller import EmulatedFanucController

STREAM_PROGRAM_NAME = "STREAM_MOTN"
CLOSE_OUTPUT_PORT = 1
OPEN_OUTPUT_PORT = 2  # the valve's outputs, as RO or as DO
MAX_PENDING_INSTRUCTIONS = 8
RAMP_CYCLES = 12  # over which a planned motion accelerates
ERROR_SERVO_OFF = 2556935
ERROR_NOT_RUNNING = 2556937
ERROR_RESET_FAILED = 2556940
ERROR_UNKNOWN_COMMAND = 2556941
ERROR_BUSY = 2556943
ERROR_INVALID_VALUE = 2556949
ERROR_ALREADY_CONNECTED = 2556954
ERROR_QUEUE_FULL = 2556956
ERROR_INVALID_SEQUENCE = 2556957
ERROR_INVALID_POSITION = 2556964
ERROR_INVALID_PORT = 2556966
ERROR_INVALID_PROGRAM = 2556981
RmiMessage = dict[str, Any]


class _RequestError(Exception):
    pass


def _require(condition: object, error: int) -> None:
    if not condition:
        raise _RequestError(error)


def _format_named_values(prefix: str, names: Any, values: np.ndarray) -> dict[str, float]:
    return {f"{prefix}{name}": round(value, 3) for name, value in zip(names, values.tolist(), strict=True)}


class RmiServer:
    def __init__(self, controller: EmulatedFanucController) -> None:
        self.outputs = dict.fromkeys(range(1, 9), 0)
        self._controller = controller
        self._is_program_running = False
        self._next_sequence_id = 1
        self._instructions: deque[RmiMessage] = deque()  # the first is being executed
        self._is_instruction_started = False

    def handle_request(self, request: RmiMessage) -> RmiMessage | None:
        """Return the reply to `request`, or None for an accepted instruction, which `run_cycle` answers later."""
        echo = {key: request[key] for key in ("Command", "Instruction", "SequenceID") if key in request}
        try:
            if "Instruction" in request:
                self._enqueue_instruction(request)
                return None
            return echo | {"ErrorID": 0} | self._run_command(request)
        except _RequestError as request_error:
            error = request_error.args[0]
            return ({"Command": "Unknown"} if error == ERROR_UNKNOWN_COMMAND else echo) | {"ErrorID": error}
        except KeyError, TypeError, ValueError:
            return echo | {"ErrorID": ERROR_INVALID_VALUE}

    def run_cycle(self) -> RmiMessage | None:
        """Start or complete the first pending instruction, and return the message to send, if any."""
        controller = self._controller
        if controller.active_alarm and self._is_program_running:
            self.stop_program()
            return {"Communication": "FRC_SystemFault", "SequenceID": self._next_sequence_id - 1}
        if (
            not self._instructions
            or controller.planned_points
            or (self._is_instruction_started and controller.accepts_commands)
        ):
            return None
        request = self._instructions[0]
        self._is_instruction_started = not self._is_instruction_started
        if not self._is_instruction_started:
            self._instructions.popleft()
            return {"Instruction": request["Instruction"], "ErrorID": 0, "SequenceID": request["SequenceID"]}
        if request["Instruction"] == "FRC_Call":
            controller.accepts_commands = True
        else:
            self._plan_joint_motion(self._parse_goal(request), request["Speed"])
        return None

    def stop_program(self) -> None:
        if self._is_program_running and not self._controller.active_alarm:
            self._controller.abort_motion()
        self._is_program_running = False
        self._is_instruction_started = False
        self._instructions.clear()

    def _run_command(self, request: RmiMessage) -> RmiMessage:
        controller = self._controller
        match request.get("Command"):
            case "FRC_GetStatus":
                return {
                    "ServoReady": int(not controller.active_alarm),
                    "TPMode": int(controller.pendant_enabled),
                    "RMIMotionStatus": int(self._is_program_running),
                    "ProgramStatus": 0 if self._is_program_running else 1,
                    "SingleStepMode": 0,
                    "NumberUTool": 10,
                    "NextSequenceID": self._next_sequence_id,
                    "NumberUFrame": 9,
                    "Override": 100,
                }
            case "FRC_ReadError":
                return {"ErrorData": controller.active_alarm or ""}
            case "FRC_ReadJointAngles":
                angles = np.append(
                    to_controller_angles(controller.simulation.joint_positions, j3_from_horizon=True), np.zeros(3)
                )
                return {"TimeTag": controller.sequence, "JointAngle": _format_named_values("J", range(1, 10), angles)}
            case "FRC_ReadCartesianPosition":
                return {
                    "TimeTag": controller.sequence,
                    "Position": _format_named_values("", "XYZWPR", controller.get_flange_pose()),
                }
            case "FRC_ReadIOPort":
                _require(request["PortNumber"] in self.outputs, ERROR_INVALID_PORT)
                return request | {"PortValue": self.outputs[request["PortNumber"]]}
            case "FRC_WriteIOPort":
                self._write_output(request["PortNumber"], (0, 1).index(request["PortValue"]))
            case "FRC_WriteDOUT":
                self._write_output(request["PortNumber"], ("OFF", "ON").index(request["PortValue"]))
            case "FRC_Reset":
                _require(controller.reset_alarm(), ERROR_RESET_FAILED)
            case "FRC_Initialize":
                _require(not controller.active_alarm, ERROR_SERVO_OFF)
                _require(not self._is_program_running, ERROR_BUSY)
                controller.abort_motion()
                self._is_program_running = True
                self._next_sequence_id = 1
            case "FRC_Abort":
                _require(self._is_program_running, ERROR_NOT_RUNNING)
                self.stop_program()
            case _:
                raise _RequestError(ERROR_UNKNOWN_COMMAND)
        return {}

    def _write_output(self, port: int, value: int) -> None:
        _require(port in self.outputs, ERROR_INVALID_PORT)
        self.outputs[port] = value
        if self.outputs[CLOSE_OUTPUT_PORT] and self.outputs[OPEN_OUTPUT_PORT]:
            self._controller.alarm_history.append("both of the valve's coils are on")
        elif self.outputs[CLOSE_OUTPUT_PORT] or self.outputs[OPEN_OUTPUT_PORT]:
            self._controller.simulation.grip = self.outputs[CLOSE_OUTPUT_PORT]

    def _parse_goal(self, request: RmiMessage) -> np.ndarray:
        angles = np.array([request["JointAngle"][f"J{number}"] for number in range(1, 7)], float)
        return from_controller_angles(angles, j3_from_horizon=True)

    def _enqueue_instruction(self, request: RmiMessage) -> None:
        _require(self._is_program_running, ERROR_NOT_RUNNING)
        _require(len(self._instructions) < MAX_PENDING_INSTRUCTIONS, ERROR_QUEUE_FULL)
        _require(request["SequenceID"] == self._next_sequence_id, ERROR_INVALID_SEQUENCE)
        if request["Instruction"] == "FRC_Call":
            _require(request["ProgramName"] == STREAM_PROGRAM_NAME, ERROR_INVALID_PROGRAM)
        else:
            _require(request["Instruction"] == "FRC_JointMotionJRep", ERROR_UNKNOWN_COMMAND)
            _require(request["SpeedType"] == "Percent" and request["Speed"] in range(1, 101), ERROR_INVALID_VALUE)
            _require(request["TermType"] in ("FINE", "CNT"), ERROR_INVALID_VALUE)
            _require(self._controller.is_within_joint_limits(self._parse_goal(request)), ERROR_INVALID_POSITION)
        self._next_sequence_id += 1
        self._instructions.append(request)

    def _plan_joint_motion(self, goal: np.ndarray, speed_percent: int) -> None:
        """Append a motion to `goal` [6] in degrees, at `speed_percent` of the maximum joint speed."""
        start = self._controller.simulation.setpoint
        duration_s = (
            np.abs(to_controller_angles(goal - start, j3_from_horizon=True) / LR_MATE.max_speed_deg_s).max()
            * 100
            / speed_percent
        )
        speeds = np.convolve(np.ones(max(1, math.ceil(duration_s / self._controller.period_s))), np.ones(RAMP_CYCLES))
        self._controller.planned_points.extend(start + np.outer(speeds.cumsum() / speeds.sum(), goal - start))
