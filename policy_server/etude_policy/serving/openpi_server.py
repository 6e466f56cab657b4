"""Serves the policy server's action chunks to clients of openpi's websocket protocol."""

import hmac
import ipaddress
import itertools
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from etude_core.errors import EtudeError
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import RobotSpec
from etude_core.transport.messages import Acknowledgment, ActionChunk
from etude_core.transport.openpi_protocol import API_KEY_ENV_VAR, MAX_MESSAGE_BYTES, decode_message, encode_message
from etude_core.transport.sockets import Client
from etude_policy.serving.request_translation import RequestTranslator, make_metadata, make_reply

INFERENCE_TIMEOUT_S = 90.0  # a base policy that hangs reaches its own timeout sooner
END_OF_EPISODE_TIMEOUT_S = 1.0


def require_api_key_unless_loopback(host: str, api_key: str) -> None:
    """Raise `EtudeError` if `api_key` is empty and `host` resolves to any address other than loopback."""
    try:
        addresses = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise EtudeError(f"--host {host!r} is not an address.") from error
    if not api_key and not all(address.is_loopback for address in addresses):
        raise EtudeError(f"Other machines can reach {host}, so set {API_KEY_ENV_VAR} to a key for them to send.")


class OpenpiServer:
    """Answers each request with the chunk that begins at its observation. Each connection has its own thread."""

    def __init__(self, policy_address: str, robot_spec: RobotSpec, instruction: Instruction, api_key: str) -> None:
        self._policy_address = policy_address
        self._robot_spec = robot_spec
        self._instruction = instruction
        self._api_key = api_key
        self._client_indices = itertools.count()

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check or a wrong API key. None accepts the connection."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        authorization = "".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._api_key and not hmac.compare_digest(authorization, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    def _handle_connection(self, connection: ServerConnection) -> None:
        translator = RequestTranslator(f"openpi-{next(self._client_indices)}", self._robot_spec, self._instruction)
        with closing(Client(self._policy_address)) as policy_client, suppress(ConnectionClosed):
            try:
                connection.send(encode_message(make_metadata(self._robot_spec)))
                for message in connection:
                    start_time = time.monotonic()
                    observation = translator.parse_request(decode_message(message))
                    chunk = policy_client.call(observation, ActionChunk, INFERENCE_TIMEOUT_S)
                    connection.send(encode_message(make_reply(chunk, time.monotonic() - start_time)))
            except EtudeError as error:
                connection.send(str(error))  # openpi's clients raise a text frame as an error
                connection.close(CloseCode.INTERNAL_ERROR)
            finally:
                with suppress(EtudeError):
                    policy_client.call(translator.end_episode(), Acknowledgment, END_OF_EPISODE_TIMEOUT_S)

    @contextmanager
    def serve_clients(self, host: str, port: int) -> Iterator[int]:
        """Serve in the background, and yield the bound port. A `port` of 0 selects any free one.

        A request with an Origin header is refused, since any web page could otherwise reach a server on loopback.
        """
        try:
            server = serve(
                self._handle_connection,
                sock=socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET),
                origins=[None],
                process_request=self._check_handshake,
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
            )
        except OSError as error:
            raise EtudeError(f"Cannot listen on port {port} of {host} ({error.strerror}); try --port.") from error
        with server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield server.socket.getsockname()[1]
