"""A client of the Remote Motion Interface (RMI): lines of JSON over TCP."""

import contextlib
import json
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from etude_core.config.rigs.industrial import FanucSettings
from etude_core.errors import EtudeError
from etude_robot.drivers.fanuc.alarms import format_rmi_error

REPLY_TIMEOUT_S = 3.0
RmiReply = dict[str, Any]
ReplyCallback = Callable[[RmiReply], object]


def check_reply(reply: RmiReply) -> RmiReply:
    """Return `reply`, or raise `EtudeError` if it has a nonzero `ErrorID`."""
    if error := reply.get("ErrorID"):
        raise EtudeError(format_rmi_error(reply.get("Command") or reply.get("Instruction") or "FRC_Connect", error))
    return reply


class RmiClient:
    """An RMI connection. `connect_command` is the handshake, which returns the session's port."""

    def __init__(self, settings: FanucSettings, connect_command: str) -> None:
        # The controller accepts one command at a time, so only the first is in flight.
        self._command_queue: deque[tuple[RmiReply, ReplyCallback]] = deque()
        self._instruction_callbacks: dict[int, ReplyCallback] = {}
        self._sequence_id = 0
        self._buffer = b""
        self._request_time = 0.0
        try:
            with socket.create_connection((settings.address, settings.rmi_port), REPLY_TIMEOUT_S) as self._socket:
                port = self._request_and_wait({"Communication": connect_command})["PortNumber"]
            self._socket = socket.create_connection((settings.address, port), REPLY_TIMEOUT_S)
        except OSError as error:
            raise EtudeError(
                f"{settings.address} does not answer RMI on port {settings.rmi_port} ({error}); check the address and "
                "the cable, and that the controller has option R912, Remote Motion Interface."
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_request(self, name: str, on_reply: ReplyCallback, **fields: object) -> None:
        """Queue the command `name` without blocking. `poll_messages` passes its reply to `on_reply`."""
        self._enqueue_command({"Command": name, **fields}, on_reply)

    def call_command(self, name: str, **fields: object) -> RmiReply:
        """Send the command `name`, block until its reply, and return it. Raises `EtudeError` if it fails."""
        if name == "FRC_Initialize":
            self._sequence_id = 0
            self._instruction_callbacks = {}
        return self._request_and_wait({"Command": name, **fields})

    def send_instruction(self, name: str, on_reply: ReplyCallback, **fields: object) -> None:
        """Send the program instruction `name` without blocking. `on_reply` is called once it has been executed."""
        self._sequence_id += 1
        self._instruction_callbacks[self._sequence_id] = on_reply
        self._send_json({"Instruction": name, "SequenceID": self._sequence_id, **fields})

    def poll_messages(self, timeout_s: float = 0.0) -> None:
        """Dispatch the replies that arrive within `timeout_s`. Raises `EtudeError` if the connection has failed."""
        if select.select([self._socket], [], [], timeout_s)[0]:
            if not (data := self._socket.recv(65536)):
                raise EtudeError("The controller closed the RMI connection; check that it is on.")
            self._buffer += data
        elif self._command_queue and time.monotonic() - self._request_time > REPLY_TIMEOUT_S:
            raise EtudeError("The controller has stopped answering RMI; check its cable.")
        while b"\n" in self._buffer:
            line, self._buffer = self._buffer.split(b"\n", 1)
            try:
                reply = dict(json.loads(line))
            except ValueError, TypeError:
                raise EtudeError("What answers at fanuc.address and fanuc.rmi_port is not RMI.") from None
            self._dispatch_reply(reply)

    def close(self) -> None:
        """Disconnect, ignoring errors."""
        with contextlib.suppress(EtudeError, OSError), self._socket:
            self._request_and_wait({"Communication": "FRC_Disconnect"})

    def _send_json(self, request: RmiReply) -> None:
        self._socket.sendall(json.dumps(request).encode() + b"\r\n")

    def _send_next_command(self) -> None:
        self._request_time = time.monotonic()
        self._send_json(self._command_queue[0][0])

    def _enqueue_command(self, request: RmiReply, on_reply: ReplyCallback) -> None:
        self._command_queue.append((request, on_reply))
        if len(self._command_queue) == 1:
            self._send_next_command()

    def _request_and_wait(self, request: RmiReply) -> RmiReply:
        replies: list[RmiReply] = []
        self._enqueue_command(request, replies.append)
        while not replies:
            self.poll_messages(0.05)
        return check_reply(replies[0])

    def _dispatch_reply(self, reply: RmiReply) -> None:
        if reply.get("Communication") == "FRC_Terminate":
            raise EtudeError("The controller ended the RMI connection.")
        if "Instruction" in reply:
            self._instruction_callbacks.pop(reply.get("SequenceID", 0), check_reply)(reply)
        # The status poll reports a system fault.
        elif self._command_queue and reply.get("Communication") != "FRC_SystemFault":
            _, on_reply = self._command_queue.popleft()
            if self._command_queue:
                self._send_next_command()
            on_reply(reply)
