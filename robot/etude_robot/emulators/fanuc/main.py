"""The FANUC emulator's sockets, on loopback: Stream Motion over UDP, and RMI over TCP."""

import contextlib
import json
import selectors
import socket
import struct
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

from etude_core.errors import EtudeError
from etude_robot.drivers.fanuc import packets
from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.commands import ReplyCallback, parse_choice, parse_number, stdin_command
from etude_robot.emulators.common.device_directory import open_device_directory
from etude_robot.emulators.fanuc.controller import EmulatedFanucController
from etude_robot.emulators.fanuc.rmi_server import ERROR_ALREADY_CONNECTED, RmiMessage, RmiServer
from etude_robot.emulators.industrial.commands import WorkcellCommands, run_emulator_loop
from etude_robot.emulators.industrial.scripted_operator import ScriptedOperator
from etude_robot.emulators.industrial.simulation import WorkcellSimulation

HOST = "127.0.0.1"
_SO_TIMESTAMPNS = 35  # the kernel's arrival timestamp, which excludes the emulator's own delay
_TIMESPEC = struct.Struct("ll")


class FanucServer(EmulatedFanucController):
    def __init__(self, simulation: WorkcellSimulation, dialect: packets.Dialect, ports: tuple[int, int]) -> None:
        super().__init__(simulation, dialect)
        self.rmi = RmiServer(self)
        self.selector = selectors.SelectSelector()
        self.reply_latencies_s: deque[float] = deque(maxlen=1_000_000)  # from a status to its command
        self.statuses_to_drop = 0
        self._status_send_times: dict[int, float] = {}  # by sequence number modulo 256
        self._peer: tuple[str, int] | None = None
        self._session: socket.socket | None = None
        self._stream_socket = socket.socket(type=socket.SOCK_DGRAM)
        try:
            self._stream_socket.bind((HOST, ports[0]))
            handshake_listener, self._session_listener = (socket.create_server((HOST, port)) for port in (ports[1], 0))
        except OSError as error:
            raise EtudeError(
                f"Cannot bind UDP port {ports[0]} and TCP port {ports[1]} ({error}); try --ports."
            ) from error
        self.ports = {
            "stream_port": self._stream_socket.getsockname()[1],
            "rmi_port": handshake_listener.getsockname()[1],
        }
        self._stream_socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self.selector.register(self._stream_socket, selectors.EVENT_READ, self._read_datagrams)
        for listener in (handshake_listener, self._session_listener):
            self.selector.register(listener, selectors.EVENT_READ, partial(self._accept_connection, listener))

    def run_cycle(self) -> None:
        status = self.make_status_packet()
        if status and self._peer:
            self._status_send_times[self.sequence % 256] = time.time()
            if not self.statuses_to_drop:
                self._stream_socket.sendto(status, self._peer)
            self.statuses_to_drop = max(0, self.statuses_to_drop - 1)
        super().run_cycle()
        if (message := self.rmi.run_cycle()) and self._session:
            self._send_message(self._session, message)

    def _read_datagrams(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                packet, ancillary_data, _, peer = self._stream_socket.recvmsg(2048, 64, socket.MSG_DONTWAIT)
                packet_type = int.from_bytes(packet[:4])
                if packet_type == packets.START_PACKET_TYPES[self.dialect]:
                    self._peer = peer
                if packet_type in packets.COMMAND_STRUCTS and (
                    send_time := self._status_send_times.pop(int.from_bytes(packet[8:12]) % 256, None)
                ):
                    seconds, nanoseconds = _TIMESPEC.unpack(ancillary_data[0][2])
                    self.reply_latencies_s.append(seconds + nanoseconds / 1e9 - send_time)
                if reply := self.handle_packet(packet):
                    self._stream_socket.sendto(reply, peer)

    def _accept_connection(self, listener: socket.socket) -> None:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if listener is self._session_listener and not self._session:
            self._session = connection
        self.selector.register(connection, selectors.EVENT_READ, partial(self._read_lines, connection, bytearray()))

    def _read_lines(self, connection: socket.socket, buffer: bytearray) -> None:
        chunk = b""
        with contextlib.suppress(OSError):
            chunk = connection.recv(65536)
        *lines, buffer[:] = (buffer + chunk).split(b"\r\n")
        for line in lines:
            request: RmiMessage = {}
            with contextlib.suppress(ValueError, TypeError):
                request = dict(json.loads(line))
            if reply := self._handle_rmi_request(connection, request):
                self._send_message(connection, reply)
        if not chunk:
            self._end_session(connection)
            self.selector.unregister(connection)
            connection.close()

    def _handle_rmi_request(self, connection: socket.socket, request: RmiMessage) -> RmiMessage | None:
        connect_commands = ("FRC_Connect", "FRC_Connect_STMO")[: 1 + (self.dialect == "fanuc")]
        if request.get("Communication") in connect_commands:
            versions = {"MajorVersion": 7, "MinorVersion": 0, "PortNumber": self._session_listener.getsockname()[1]}
            return request | versions | {"ErrorID": ERROR_ALREADY_CONNECTED if self._session else 0}
        if request.get("Communication") == "FRC_Disconnect":
            self._end_session(connection)
            return request | {"ErrorID": 0}
        return self.rmi.handle_request(request if connection is self._session else {})

    def _end_session(self, connection: socket.socket) -> None:
        if connection is self._session:
            self._session = None

    def _send_message(self, connection: socket.socket, message: RmiMessage) -> None:
        with contextlib.suppress(OSError):
            connection.send(json.dumps(message).encode() + b"\r\n", socket.MSG_DONTWAIT)


class FanucCommands(WorkcellCommands):
    def __init__(self, server: FanucServer, operator: ScriptedOperator, cameras: SceneCameras) -> None:
        super().__init__(server.simulation, server, operator, cameras)
        self._server = server

    @stdin_command("alarm", "CODE: raise an alarm, such as SRVO-004")
    def raise_alarm(self, code: str) -> None:
        self._server.raise_alarm(code.upper())

    @stdin_command("reset", ": press RESET, and start the streaming program manually")
    def reset_controller(self) -> None:
        self._server.accepts_commands = self._server.reset_alarm()

    @stdin_command("lose", "COUNT: drop the next statuses")
    def drop_statuses(self, status_count: str) -> None:
        self._server.statuses_to_drop = int(parse_number(status_count, 0, 1e9))

    @stdin_command("version", "1|2: of the classic dialect; 1 takes single precision only")
    def set_protocol_version(self, version: str) -> None:
        self._server.version = int(parse_choice(version, ("1", "2")))

    @stdin_command("j3", "horizon|link: the reference of Stream Motion's J3 angle")
    def set_j3_reference(self, reference: str) -> None:
        self._server.j3_from_horizon = parse_choice(reference, ("horizon", "link")) == "horizon"

    @stdin_command("patient", "on|off: wait for late commands, for use on an overloaded computer")
    def set_late_command_tolerance(self, state: str) -> None:
        self._server.tolerates_late_commands = parse_choice(state, ("on", "off")) == "on"

    @stdin_command("timing", ": ms from a status to its command, since the last `timing`")
    def get_reply_latencies(self) -> dict[str, object]:
        latencies_ms = 1000 * np.array(self._server.reply_latencies_s or [0])
        count = len(self._server.reply_latencies_s)
        median, p999, maximum = np.quantile(latencies_ms, (0.5, 0.999, 1)).tolist()
        self._server.reply_latencies_s.clear()
        return {"replies": count, "median": median, "p999": p999, "worst": maximum}


def run_emulator(
    symlink_path: Path | None,
    width: int,
    height: int,
    emit_reply: ReplyCallback,
    dialect: packets.Dialect,
    ports: tuple[int, int],
) -> None:
    """Run until interrupted. `ports` are the Stream Motion and RMI ports; 0 selects a free one."""
    simulation = WorkcellSimulation("fanuc", width, height)
    server = FanucServer(simulation, dialect, ports)
    with open_device_directory(simulation.model, simulation.data, symlink_path) as (directory, cameras):
        operator = ScriptedOperator(simulation, directory / "spacemouse")
        addresses = {"address": HOST, **server.ports, "dialect": dialect, "spacemouse": str(directory / "spacemouse")}
        emit_reply({"ready": True, **addresses, "cameras": cameras.socket_paths})
        run_emulator_loop(
            simulation=simulation,
            controller=server,
            operator=operator,
            cameras=cameras,
            selector=server.selector,
            commands=FanucCommands(server, operator, cameras),
            emit_reply=emit_reply,
        )
