"""The robot's client of the policy server."""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import zmq
from msgspec.structs import replace

from etude_core.schema.episode_records import ScheduledChunk
from etude_core.transport import frame_compression
from etude_core.transport.messages import ActionChunk, EndOfEpisode, ErrorReply, Observation
from etude_core.transport.service import LaunchConfig
from etude_core.transport.sockets import Client

SLOW_REPLY_LATENCY_FRACTION = 0.6  # of the allowed latency, above which a reply is slow
SLOW_REPLY_COUNT_THRESHOLD = 3  # consecutive slow replies after which frames are sent as JPEG
# An observation that cannot be sent now is stale later.
_NO_BACKLOG_OPTIONS: dict[int, int] = {zmq.IMMEDIATE: 1, zmq.SNDHWM: 8}


class PolicyClient:
    """Sends observations and collects action chunks without blocking."""

    def __init__(self, launch: LaunchConfig, real_time: bool) -> None:
        """Connect to the policy server. If none was launched, as while recording, nothing is sent."""
        options = _NO_BACKLOG_OPTIONS if real_time else None
        self._client = Client(*launch.get_route("policy"), options) if "policy" in launch.roles else None
        self._is_remote = launch.paired
        # Compression runs on a thread, so that it never delays a tick.
        self._send_executor = ThreadPoolExecutor(1, "compression") if launch.paired and real_time else None
        self._socket_lock = threading.Lock()
        self._request_ids = itertools.count(1)
        self._image_size_px: int | None = None
        self._slow_reply_count = 0
        # Request IDs, and the times after which their replies are slow.
        self._deadlines: deque[tuple[int, float]] = deque(maxlen=50)
        self._first_observation: Observation | None = None
        self._generation = 0
        self._awaited_request_id: int | None = None  # the latest request for a chunk
        self._last_reply_id = 0
        self._scheduled_chunks: list[ScheduledChunk] = []
        self._error: str | None = None

    @property
    def is_awaiting_chunk(self) -> bool:
        """Whether the latest request for an action chunk has no reply yet."""
        return self._awaited_request_id is not None and not self.has_replied(self._awaited_request_id)

    def has_replied(self, request_id: int) -> bool:
        """Return whether `request_id` has a reply. The server replies in order."""
        return self._last_reply_id >= request_id

    def _compress_and_send(self, client: Client, request_id: int, message: Observation | EndOfEpisode) -> None:
        if self._is_remote and isinstance(message, Observation):
            needs_full_resolution = message.instruction.images and not message.step
            image_size_px = None if needs_full_resolution else self._image_size_px
            use_jpeg = self._slow_reply_count >= SLOW_REPLY_COUNT_THRESHOLD
            message = replace(
                message,
                images={
                    name: frame_compression.compress_frame(image, image_size_px, use_jpeg)
                    for name, image in message.images.items()
                },
            )
        with self._socket_lock:
            client.send(request_id, message)

    def _send_request(self, message: Observation | EndOfEpisode) -> int:
        if self._client is None:
            return 0
        request_id = next(self._request_ids)
        if self._send_executor:
            self._send_executor.submit(self._compress_and_send, self._client, request_id, message)
        else:
            self._compress_and_send(self._client, request_id, message)
        return request_id

    def send_observation(self, observation: Observation) -> None:
        """Send `observation`. If its `first_step` is set, the server replies with an action chunk."""
        if self._first_observation is None or self._first_observation.episode != observation.episode:
            self._first_observation = observation
        elif observation.generation != self._generation and observation.first_step is not None:
            # The policy localizes the task in the first frames, which a server that restarted during the stop has lost.
            self._send_request(replace(self._first_observation, first_step=None, is_resent=True))
        request_id = self._send_request(observation)
        self._generation = observation.generation
        if observation.first_step is not None:
            self._awaited_request_id = request_id
            slow_after_s = SLOW_REPLY_LATENCY_FRACTION * observation.spec.lead_ticks / observation.spec.rate_hz
            self._deadlines.append((request_id, time.monotonic() + slow_after_s))

    def end_episode(self, robot: str, episode: str) -> int:
        """Notify the server that `episode` has ended. Return the request's ID, or 0 with no server."""
        return self._send_request(EndOfEpisode(robot, episode))

    def _schedule_chunk(self, chunk: ActionChunk) -> None:
        actions = tuple(map(tuple, chunk.actions.astype(float).tolist()))
        self._scheduled_chunks.append(
            ScheduledChunk(
                generation=chunk.generation,
                first_step=chunk.first_step,
                actions=actions,
                policy_version=chunk.policy_version,
            )
        )
        self._image_size_px = chunk.image_size_px
        if self._send_executor and self._slow_reply_count < SLOW_REPLY_COUNT_THRESHOLD:
            is_slow = time.monotonic() > dict(self._deadlines).get(self._last_reply_id, 0)
            self._slow_reply_count = self._slow_reply_count + 1 if is_slow else 0

    def poll_replies(self, timeout_s: float) -> None:
        """Collect the replies that have arrived, waiting up to `timeout_s` for the first."""
        with self._socket_lock:
            while self._client and (reply := self._client.receive(timeout_s)):
                timeout_s = 0
                self._last_reply_id, message = reply
                if isinstance(message, ActionChunk) and message.actions.ndim == 2:
                    self._schedule_chunk(message)
                elif isinstance(message, ErrorReply) and self._last_reply_id == self._awaited_request_id:
                    self._error = message.reason

    def pop_results(self) -> tuple[tuple[ScheduledChunk, ...], str | None]:
        """Return the action chunks collected since the previous call, and the server's error, if any."""
        results = tuple(self._scheduled_chunks), self._error
        self._scheduled_chunks = []
        self._error = None
        return results
