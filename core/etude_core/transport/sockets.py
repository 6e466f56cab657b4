"""ZeroMQ server and client sockets. Sending never blocks: a message is dropped if the peer's queue is full."""

import contextlib
import itertools
from dataclasses import dataclass

import zmq

from etude_core.errors import EtudeError
from etude_core.transport.codec import NO_REPLY_ID, Codec, read_request_id
from etude_core.transport.messages import ErrorReply, Message
from etude_core.transport.pairing import HostKeys, Pairing

MAX_MESSAGE_BYTES = 64 * 2**20  # a larger message is answered with an error
MAX_FRAME_BYTES = 4 * MAX_MESSAGE_BYTES  # a larger frame is not read, and its connection is dropped
# Without heartbeats, TCP would take minutes to detect a broken connection.
HEARTBEAT_INTERVAL_MS = 1000
CONNECTION_TIMEOUT_MS = 8000
_LOCAL_ADDRESS_PREFIXES = ("ipc://", "inproc://", "tcp://127.0.0.1:", "tcp://[::1]:")


class _Socket:
    def __init__(self, socket_type: int) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 20)  # ms
        self._codec = Codec()

    def _configure(self, address: str, is_encrypted: bool) -> None:
        if not is_encrypted and not address.startswith(_LOCAL_ADDRESS_PREFIXES):
            raise EtudeError(f"{address} is not a local address, so it needs keys.")
        if is_encrypted:
            self.socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MS
            self.socket.heartbeat_timeout = CONNECTION_TIMEOUT_MS
            self.socket.handshake_ivl = CONNECTION_TIMEOUT_MS
            self.socket.connect_timeout = CONNECTION_TIMEOUT_MS // 2
        self.socket.ipv6 = "[" in address

    def send(self, request_id: int, message: Message, *peer: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send_multipart([*peer, *self._codec.encode(request_id, message)], zmq.DONTWAIT, copy=False)

    def _receive_frames(self, timeout_s: float) -> list[memoryview] | None:
        if not self.socket.poll(round(timeout_s * 1000)):
            return None
        return [frame.buffer for frame in self.socket.recv_multipart(copy=False)]

    def close(self) -> None:
        self.socket.close()


@dataclass(frozen=True)
class Request:
    """A received message, with the routing ID of its sender."""

    peer: bytes
    request_id: int
    message: Message


class Server(_Socket):
    """A ROUTER socket that receives requests from any number of clients."""

    def __init__(self, address: str, keys: HostKeys | None = None) -> None:
        super().__init__(zmq.ROUTER)
        self.current_peer = b""  # the sender of the request that is being handled
        self.listen(address, keys)

    def listen(self, address: str, keys: HostKeys | None) -> None:
        """Bind to `address`, which must be local unless `keys` is given."""
        self._configure(address, keys is not None)
        if keys:
            keys.enable_curve_server(self.socket)
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise EtudeError(f"Cannot listen at {address}: {zmq.strerror(error.errno or 0)}.") from error

    def receive(self, timeout_s: float) -> Request | None:
        """Return the next request, or None after `timeout_s`.

        A malformed or oversized message is answered with an `ErrorReply`, and also gives None.
        """
        frames = self._receive_frames(timeout_s)
        if frames is None:
            return None
        peer = bytes(frames[0])
        request_id = read_request_id(frames[1:])
        try:
            if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
                raise EtudeError(f"The message has {size:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}.")
            return Request(peer, request_id, self._codec.decode(frames[1:]))
        except EtudeError as error:
            self.send(request_id, ErrorReply(str(error)), peer)
            return None

    def send_reply(self, request: Request, message: Message) -> None:
        """Answer `request` with `message`, unless it expects no reply."""
        if request.request_id != NO_REPLY_ID:
            self.send(request.request_id, message, request.peer)

    def send_event(self, peer: bytes, event: Message) -> None:
        """Send `peer` a message that is not a reply."""
        self.send(NO_REPLY_ID, event, peer)


class Client(_Socket):
    """A DEALER socket connected to one server. `options` are ZeroMQ socket options."""

    def __init__(self, address: str, pairing: Pairing | None = None, options: dict[int, int] | None = None) -> None:
        super().__init__(zmq.DEALER)
        self._configure(address, pairing is not None)
        if pairing:
            pairing.enable_curve_client(self.socket)
        for option, value in (options or {}).items():
            self.socket.setsockopt(option, value)
        self._request_ids = itertools.count(1)
        self._connect(address)

    def _connect(self, address: str) -> None:
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:
            raise EtudeError(f"{address} is not an address.") from error

    def send_message(self, message: Message) -> None:
        """Send `message` without expecting a reply."""
        self.send(NO_REPLY_ID, message)

    def send_request(self, message: Message) -> int:
        """Send `message`, and return the request ID that its reply will carry."""
        request_id = next(self._request_ids)
        self.send(request_id, message)
        return request_id

    def receive(self, timeout_s: float) -> tuple[int, Message] | None:
        """Return the next request ID and message, or None after `timeout_s`. An event has `NO_REPLY_ID`."""
        frames = self._receive_frames(timeout_s)
        return None if frames is None else (read_request_id(frames), self._codec.decode(frames))

    def call[T](self, message: Message, reply_type: type[T], timeout_s: float) -> T:
        """Send `message` and wait for its reply, discarding other messages.

        Raise `EtudeError` on an error reply, or if nothing arrives for `timeout_s`.
        """
        request_id = self.send_request(message)
        while reply := self.receive(timeout_s):
            if reply[0] == request_id:
                return expect_reply(reply[1], reply_type)
        raise EtudeError(f"{type(message).__name__} got no answer within {timeout_s:g} s.")


def expect_reply[T](reply: Message, reply_type: type[T]) -> T:
    """Return `reply` if it is a `reply_type`, and otherwise raise `EtudeError` with its reason."""
    if isinstance(reply, reply_type):
        return reply
    raise EtudeError(reply.reason if isinstance(reply, ErrorReply) else f"Unexpected reply: {type(reply).__name__}.")
