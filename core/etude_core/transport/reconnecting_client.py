"""A client whose requests survive a disconnect or a service restart. Never use it for motion commands."""

import time

import zmq
from msgspec.structs import replace

from etude_core.transport.codec import NO_REPLY_ID
from etude_core.transport.messages import STATEFUL_REQUESTS, ErrorReply, Hello, Message, OpenRun
from etude_core.transport.pairing import Pairing
from etude_core.transport.sockets import Client

POLL_INTERVAL_S = 0.1  # between checks for a disconnect
RECONNECT_INTERVAL_S = 0.3  # the minimum time between two connections


class ReconnectingClient(Client):
    """After a disconnect, resends the latest of each type in `STATEFUL_REQUESTS`, then every pending request.

    A request may therefore be handled twice, and must be idempotent.
    """

    def __init__(self, address: str, pairing: Pairing | None = None) -> None:
        self._route = address, pairing
        self._stateful_requests: dict[type, Message] = {}
        self._pending_requests: dict[int, Message] = {}
        self._resync_request_ids: set[int] = set()  # of resent stateful requests, whose replies are discarded
        super().__init__(address, pairing)

    def _connect(self, address: str) -> None:
        self._disconnect_monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._connected_at = time.monotonic()
        super()._connect(address)

    @property
    def is_resyncing(self) -> bool:
        """Whether the service has yet to acknowledge the resent stateful requests."""
        return bool(self._resync_request_ids)

    def send_request(self, message: Message) -> int:
        """Send `message`, keep it until it is answered, and return its request ID."""
        self._pending_requests[request_id := super().send_request(message)] = message
        return request_id

    def _reconnect(self) -> None:
        """Open a new socket, since the old one would deliver its queue ahead of the stateful requests."""
        to_resend = {
            request_id: message
            for request_id, message in self._pending_requests.items()
            if request_id not in self._resync_request_ids
        }
        request_ids = self._request_ids
        self.close()
        Client.__init__(self, *self._route)
        self._request_ids = request_ids
        self._pending_requests = {}
        self._resync_request_ids = {
            self.send_request(request) for request in (Hello(), *self._stateful_requests.values())
        }
        for request_id, message in to_resend.items():
            self._pending_requests[request_id] = message
            self.send(request_id, message)

    def _record_reply(self, request_id: int, reply: Message) -> bool:
        """Update the pending and stateful requests, and return whether the caller should receive `reply`."""
        request = self._pending_requests.pop(request_id, None)
        if request_id in self._resync_request_ids:
            self._resync_request_ids.remove(request_id)
            return False
        if isinstance(request, STATEFUL_REQUESTS) and not isinstance(reply, ErrorReply):
            is_rollback = isinstance(request, OpenRun) and request.restart_from is not None
            self._stateful_requests[type(request)] = replace(request, restart_from=None) if is_rollback else request
        return request is not None or request_id == NO_REPLY_ID

    def receive(self, timeout_s: float) -> tuple[int, Message] | None:
        """Return the next request ID and message, or None after `timeout_s`. Reconnects if necessary."""
        deadline = time.monotonic() + timeout_s
        while True:
            if reply := super().receive(max(0, min(POLL_INTERVAL_S, deadline - time.monotonic()))):
                if self._record_reply(*reply):
                    return reply
                continue
            if time.monotonic() > self._connected_at + RECONNECT_INTERVAL_S and self._disconnect_monitor.poll(0):
                self._reconnect()
            if time.monotonic() >= deadline:
                return None

    def close(self) -> None:
        """Close the socket and its disconnect monitor."""
        self.socket.disable_monitor()
        self._disconnect_monitor.close(linger=0)
        super().close()
