"""A client for a base policy that is served over openpi's websocket protocol."""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Mapping

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.schema.robot_spec import RobotSpec
from etude_core.transport import openpi_protocol

CONNECT_TIMEOUT_S = 5.0
_STATE_SLICE_PATTERN = re.compile(r"state(?:\[(\d*):(\d*)\])?")


class OpenpiClient:
    """Connects at its first request, and again after a failure."""

    def __init__(self, base_spec: BasePolicySpec, robot_spec: RobotSpec) -> None:
        self._address = base_spec.source
        self._connection: ClientConnection | None = None
        self._exit_stack = contextlib.ExitStack()
        remaining_inputs = dict(base_spec.input_mapping)
        self._camera_keys = {
            camera.name: remaining_inputs.pop(camera.name.lower(), openpi_protocol.get_camera_key(camera.name))
            for camera in robot_spec.cameras
        }
        self._state_slices = {}
        for robot_key, server_key in (remaining_inputs or {"state": openpi_protocol.STATE_KEY}).items():
            if not (slice_match := _STATE_SLICE_PATTERN.fullmatch(robot_key)):
                raise EtudeError(
                    f"--input names {robot_key}; allowed: {', '.join(self._camera_keys)}, state, state[FROM:TO]."
                )
            self._state_slices[server_key] = slice(*(int(bound) if bound else None for bound in slice_match.groups()))

    def _open_connection(self, timeout_s: float) -> ClientConnection:
        api_key = os.environ.get(openpi_protocol.API_KEY_ENV_VAR)
        return connect(
            self._address,
            additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
            compression=None,
            max_size=openpi_protocol.MAX_MESSAGE_BYTES,
            proxy=None,
            open_timeout=min(timeout_s, CONNECT_TIMEOUT_S),
            close_timeout=0.1,
            ping_interval=None,  # openpi's server does not answer pings during inference
        )

    def _send_request(self, request: bytes, timeout_s: float) -> bytes | str:
        was_connected = self._connection is not None
        timed_out = threading.Event()
        connection = self._connection = self._connection or self._exit_stack.enter_context(
            self._open_connection(timeout_s)
        )

        def abort_connection() -> None:
            timed_out.set()
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

        # `send` has no timeout of its own, and blocks if the server has stopped reading.
        timer = threading.Timer(timeout_s, abort_connection)
        timer.daemon = True
        timer.start()
        try:
            if not was_connected:
                connection.recv()  # the server's metadata
            connection.send(request)
            return connection.recv()
        except OSError, WebSocketException:
            if timed_out.is_set():
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()

    def act(
        self, images: Mapping[str, np.ndarray], state: np.ndarray, instruction: str, timeout_s: float
    ) -> np.ndarray:
        """Send one observation and return the server's actions [ticks, axes]. Raise `EtudeError` after `timeout_s`."""
        request = {server_key: images[robot_key] for robot_key, server_key in self._camera_keys.items()}
        request |= {server_key: state[state_slice] for server_key, state_slice in self._state_slices.items()}
        try:
            reply = self._send_request(
                openpi_protocol.encode_message({**request, openpi_protocol.PROMPT_KEY: instruction}), timeout_s
            )
            if isinstance(reply, str):  # a traceback, whose last line is the reason
                reason = reply.strip().rpartition("\n")[2][:300]
                raise EtudeError(f"it says {reason!r}, and was sent {', '.join(request)} (--input renames them)")
            return openpi_protocol.extract_array(openpi_protocol.decode_message(reply), "actions")
        except (EtudeError, OSError, ValueError, WebSocketException) as error:
            self.close()  # replies have no request ID, so a late one would be taken for the next request's
            failure = "hangs: it gave no answer in time" if isinstance(error, TimeoutError) else f"failed: {error}"
            raise EtudeError(f"The base server at {self._address} {failure}.") from error

    def close(self) -> None:
        """Close the connection, if one is open."""
        self._exit_stack.close()
        self._connection = None
