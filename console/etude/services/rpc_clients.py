"""The console's RPC clients. Waiting for a reply runs the event loop, so the display and the keys stay live."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import zmq
from msgspec.structs import replace

from etude.services.launcher import ServiceProcesses
from etude_core.transport.codec import NO_REPLY_ID
from etude_core.transport.messages import ErrorReply, HealthRequest, Message, ServiceRole, UsePolicy
from etude_core.transport.reconnecting_client import ReconnectingClient
from etude_core.transport.sockets import Client, Server, expect_reply

POLL_INTERVAL_MS = 20  # the longest interval between ticks
SYNC_POLL_INTERVAL_MS = 2  # the same, while a request waits for workspace synchronization
ROBOT_EXITED_MESSAGE = "The robot process died."

Peer = ServiceRole | Literal["depot"]
ReplyCallback = Callable[[Message], object]

logger = logging.getLogger(__name__)


class ServiceClients:
    """One client for each service. `on_event` gets unsolicited messages, and `on_tick` is called while waiting."""

    def __init__(
        self, services: ServiceProcesses, on_event: Callable[[Message], None], on_tick: Callable[[], None]
    ) -> None:
        self._services = services
        self._on_event = on_event
        self._on_tick = on_tick
        launch_config = services.launch_config
        self._event_server = Server(launch_config.get_ipc_address("console"))
        peers: list[Peer] = [*launch_config.roles, "depot"] if launch_config.paired else [*launch_config.roles]
        self._clients = {
            peer: Client(launch_config.get_ipc_address(peer))
            if peer == "robot"
            else ReconnectingClient(*launch_config.get_route(peer))
            for peer in peers
        }
        self._robot_name = pairing.robot if (pairing := launch_config.pairing) else ""
        self._callbacks: dict[tuple[Peer, int], ReplyCallback] = {}
        self._awaiting_sync: deque[tuple[threading.Event, Peer, Message, ReplyCallback]] = deque()
        self.restartable_roles: tuple[ServiceRole, ...] = ()  # services whose exit does not end the command
        self._wakeup_fds: list[int] = []

    def allow_restarts(self, roles: tuple[ServiceRole, ...]) -> None:
        """Stop treating the exit of any of `roles` as an error."""
        self.restartable_roles = roles

    def enable_stdin_wakeup(self) -> None:
        """End a wait for messages when standard input is readable, so that a key is handled immediately."""
        self._wakeup_fds = [0]

    def send_message(self, peer: Peer, message: Message) -> None:
        """Send `message` to `peer`, and expect no reply."""
        self._clients[peer].send_message(message)

    def send_request(self, peer: Peer, message: Message, on_reply: ReplyCallback = lambda reply: None) -> None:
        """Send `message` without blocking, and call `on_reply` from a later tick.

        A request to a host may name episodes, so it is queued until the host has them.
        """
        if self._robot_name and hasattr(message, "robot"):
            message = replace(message, robot=self._robot_name)
        sync_client = self._services.sync_client
        if sync_client and peer != "robot" and not isinstance(message, UsePolicy | HealthRequest):
            self._awaiting_sync.append((sync_client.request_sync(), peer, message, on_reply))
        else:
            self._callbacks[peer, self._clients[peer].send_request(message)] = on_reply

    def call[T](self, role: ServiceRole, message: Message, reply_type: type[T]) -> T:
        """Send `message` and return its reply. Raises `EtudeError` unless the reply is a `reply_type`."""
        return expect_reply(self.wait_for_reply(role, message), reply_type)

    def wait_for_reply(self, role: ServiceRole, message: Message) -> Message:
        """Send `message` and return its reply, which may be an `ErrorReply`."""
        replies: list[Message] = []
        self.send_request(role, message, replies.append)
        self.wait_until(lambda: replies)
        return replies[0]

    def wait_for_sync(self) -> None:
        """Wait until the workspace is synchronized with its host, if it has one."""
        if self._services.sync_client:
            self.wait_until(self._services.sync_client.request_sync().is_set)

    def is_resyncing(self, role: ServiceRole) -> bool:
        """Return whether `role` is still restoring its state after a restart or a lost connection."""
        client = self._clients.get(role)
        return isinstance(client, ReconnectingClient) and client.is_resyncing

    @property
    def has_robot_exited(self) -> bool:
        """Whether a robot process was launched and has exited."""
        return "robot" in self._clients and self._services.processes["robot"].poll() is not None

    def restart_robot(self) -> None:
        """Restart the robot process with a new socket, so that no command for the old process reaches the new one."""
        logger.info("Restarting the robot process at the start key")
        self._clients["robot"].close()
        self._clients["robot"] = Client(self._services.launch_config.get_ipc_address("robot"))
        self._services.start_service("robot")

    def _dispatch_messages(self) -> None:
        has_robot_exited = self.has_robot_exited  # read first, so that its last replies are still received
        while event := self._event_server.receive(0):
            self._on_event(event.message)
        for peer, client in self._clients.items():
            while reply := client.receive(0):
                request_id, message = reply
                if request_id == NO_REPLY_ID:
                    self._on_event(message)
                elif on_reply := self._callbacks.pop((peer, request_id), None):  # None if the request already failed
                    on_reply(message)
        self._services.check_processes(self.restartable_roles)
        for key in [key for key in self._callbacks if has_robot_exited and key[0] == "robot"]:
            self._callbacks.pop(key)(ErrorReply(self._services.read_exit_reason("robot") or ROBOT_EXITED_MESSAGE))
        while self._awaiting_sync and self._awaiting_sync[0][0].is_set():
            _, peer, message, on_reply = self._awaiting_sync.popleft()
            self._callbacks[peer, self._clients[peer].send_request(message)] = on_reply

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Dispatch messages and run ticks until `condition` returns a true value."""
        while not condition():
            sources: list[Any] = [endpoint.socket for endpoint in (self._event_server, *self._clients.values())]
            timeout_ms = SYNC_POLL_INTERVAL_MS if self._awaiting_sync else POLL_INTERVAL_MS
            zmq.select([*sources, *self._wakeup_fds], [], [], timeout_ms / 1000)
            self._dispatch_messages()
            self._on_tick()

    def process_events(self, duration_s: float) -> None:
        """Dispatch messages and run ticks for `duration_s` seconds, and at least once."""
        tick_counter = itertools.count()
        deadline = time.monotonic() + duration_s
        self.wait_until(lambda: next(tick_counter) and time.monotonic() > deadline)

    def close(self) -> None:
        """Close every socket."""
        for endpoint in (self._event_server, *self._clients.values()):
            endpoint.close()
