"""The Flexiv emulator's socket. The arm's network protocol is proprietary, so the socket carries SDK calls."""

import contextlib
import selectors
import socket
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.commands import ReplyCallback, stdin_command
from etude_robot.emulators.common.device_directory import open_device_directory
from etude_robot.emulators.flexiv.robot import SERIAL_NUMBER, Gripper, Robot
from etude_robot.emulators.flexiv.sdk_proxy import (
    EXCEPTION_TYPES,
    MAX_PACKET_BYTES,
    SdkCall,
    decode_sdk_value,
    encode_sdk_value,
)
from etude_robot.emulators.industrial.commands import WorkcellCommands, run_emulator_loop
from etude_robot.emulators.industrial.scripted_operator import ScriptedOperator
from etude_robot.emulators.industrial.simulation import WorkcellSimulation

SDK_VERSIONS = {"1.7": ("1.7.0", (1, 7)), "1.9": ("1.9.4.1", (1, 9))}


class SdkServer:
    def __init__(self, simulation: WorkcellSimulation, path: Path, sdk_version: str) -> None:
        self.version, version_numbers = SDK_VERSIONS[sdk_version]
        self.robot = Robot(simulation, version_numbers)
        self.recorded_calls: dict[object, tuple[SdkCall, Any]] = {}  # the latest of each signature, with its result
        self.selector = selectors.SelectSelector()
        self._sdk_objects = {"Robot": self.robot, "Gripper": Gripper(simulation)}
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(str(path))
        listener.listen()
        self.selector.register(listener, selectors.EVENT_READ, partial(self._accept_connection, listener))

    def _accept_connection(self, listener: socket.socket) -> None:
        connection = listener.accept()[0]
        self.selector.register(connection, selectors.EVENT_READ, partial(self._read_call, connection))
        with contextlib.suppress(OSError):
            connection.send(self.version.encode())

    def _read_call(self, connection: socket.socket) -> None:
        try:
            call = msgspec.msgpack.decode(connection.recv(MAX_PACKET_BYTES), type=SdkCall)
            connection.send(msgspec.msgpack.encode(self._execute_call(call)), socket.MSG_DONTWAIT)
        except OSError, msgspec.DecodeError:
            self.selector.unregister(connection)
            connection.close()

    def _execute_call(self, call: SdkCall) -> tuple[str, object]:
        """Return an empty string and the result of `call`, or its exception's type name and message."""
        error = ""
        result = None
        try:
            method = getattr(self._sdk_objects.get(call.owner), "open" if call.method == "__init__" else call.method)
            result = encode_sdk_value(method(*map(decode_sdk_value, call.arguments), **call.keywords))
        except tuple(EXCEPTION_TYPES.values()) as exception:
            error = type(exception).__name__
            result = str(exception)
        argument_types = [
            (type(value), *map(type, value if isinstance(value, list) else ()), isinstance(value, dict) and str(value))
            for value in (*call.arguments, *call.keywords.values())
        ]
        self.recorded_calls[call.owner, call.method, *call.keywords, *argument_types, getattr(result, "member", "")] = (
            call,
            result,
        )
        return error, result


class FlexivCommands(WorkcellCommands):
    def __init__(self, server: SdkServer, operator: ScriptedOperator, cameras: SceneCameras) -> None:
        super().__init__(server.robot.simulation, server.robot, operator, cameras)
        self._server = server

    @stdin_command("alarm", ": raise a minor fault")
    def raise_alarm(self) -> None:
        self._server.robot.raise_alarm("injected")

    @stdin_command("calls", ": the latest call of each signature, with its result")
    def list_calls(self) -> dict[str, object]:
        return {"calls": msgspec.to_builtins(list(self._server.recorded_calls.values()))}


def run_emulator(symlink_path: Path | None, width: int, height: int, emit_reply: ReplyCallback, sdk: str) -> None:
    """Run until interrupted. `sdk` is a key of `SDK_VERSIONS`."""
    simulation = WorkcellSimulation("flexiv", width, height)
    with open_device_directory(simulation.model, simulation.data, symlink_path) as (directory, cameras):
        server = SdkServer(simulation, directory / "robot", sdk)
        operator = ScriptedOperator(simulation, directory / "spacemouse")
        addresses = {name: str(directory / name) for name in ("robot", "spacemouse")}
        emit_reply(
            {
                "ready": True,
                "serial": SERIAL_NUMBER,
                "sdk": server.version,
                **addresses,
                "cameras": cameras.socket_paths,
            }
        )
        run_emulator_loop(
            simulation=simulation,
            controller=server.robot,
            operator=operator,
            cameras=cameras,
            selector=server.selector,
            commands=FlexivCommands(server, operator, cameras),
            emit_reply=emit_reply,
        )
