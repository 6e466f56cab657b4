"""The launch configuration, request loop and shutdown that all service processes share."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Acknowledgment, ErrorReply, Message, ServiceRole
from etude_core.transport.pairing import HostAddress, HostKeys, HostService, Pairing
from etude_core.transport.sockets import Request, Server

KNOWN_ERROR_EXIT_CODE = 3  # the service's last line of output is an error message for the operator
MAX_BATCHED_REQUESTS = 32

logger = logging.getLogger(__name__)

Device = Literal["auto", "cpu", "cuda"]
Handlers = Mapping[type, Callable[[Any], Message | None]]


class RobotOptions(msgspec.Struct, frozen=True):
    """Settings of the robot process that do not come from `rig.toml`."""

    decision_period_s: float = 0.0  # 0 selects the robot's default
    simulator: dict[str, str] = {}  # options that only a simulated robot reads


class LaunchConfig(msgspec.Struct, frozen=True):
    """What the launcher passes to each service process, as JSON in its first argument."""

    root: str  # of the workspace
    socket_directory: str  # accessible only to this user
    device: Device
    roles: tuple[ServiceRole, ...]  # the services that were launched, locally or on a host
    paired: bool = False  # whether the servers run on the workspace's paired host
    listen_address: HostAddress | None = None  # for robots on other machines
    robot_options: RobotOptions = msgspec.field(default_factory=RobotOptions)

    @property
    def workspace(self) -> Workspace:
        """The workspace at `root`."""
        return Workspace(Path(self.root))

    def get_ipc_address(self, owner: ServiceRole | HostService | Literal["console"]) -> str:
        """Return the Unix socket endpoint that `owner` listens on."""
        return f"ipc://{self.socket_directory}/{owner}"

    @property
    def pairing(self) -> Pairing | None:
        """The credentials for the paired host, or None if the servers are local."""
        return Pairing.load(Path(self.root)) if self.paired else None

    def get_route(self, server: HostService) -> tuple[str, Pairing | None]:
        """Return the endpoint of `server`, and the credentials for it if it is remote."""
        pairing = self.pairing
        return pairing.host_address.get_url(server) if pairing else self.get_ipc_address(server), pairing

    def create_server(self, role: HostService) -> Server:
        """Bind the local endpoint of `role` and, if `listen_address` is set, its encrypted TCP endpoint."""
        server = Server(self.get_ipc_address(role))
        if self.listen_address:
            server.listen(self.listen_address.get_url(role), HostKeys.load_or_create(Path(self.root)))
        return server


def handle_request(server: Server, request: Request, handlers: Handlers) -> None:
    """Dispatch `request` by its message type and send the reply.

    An exception becomes an `ErrorReply`, so that no request can terminate the service.
    """
    message_type = type(request.message)
    server.current_peer = request.peer
    try:
        if message_type not in handlers:
            raise EtudeError(f"This service does not take {message_type.__name__}.")
        reply = handlers[message_type](request.message) or Acknowledgment()
    except (EtudeError, OSError) as error:
        reply = ErrorReply(str(error))
    except Exception as error:
        logger.exception("%s failed", message_type.__name__)
        reply = ErrorReply(
            f"{message_type.__name__} failed with {type(error).__name__}; see the workspace's logs directory."
        )
    server.send_reply(request, reply)


def serve_requests(
    server: Server, handlers: Handlers, prepare_batch: Callable[[list[Message]], None] | None = None
) -> None:
    """Handle requests in order, forever.

    If several are queued, `prepare_batch` first receives all their messages, so that it can batch their work.
    """
    while True:
        # A signal delivered to another thread does not interrupt this wait, so the timeout is short.
        requests = [first] if (first := server.receive(0.1)) else []
        while prepare_batch and 0 < len(requests) < MAX_BATCHED_REQUESTS and (next_request := server.receive(0)):
            requests.append(next_request)
        if prepare_batch and len(requests) > 1:
            with contextlib.suppress(Exception):  # each handler then raises the error itself, and replies with it
                prepare_batch([request.message for request in requests])
        for request in requests:
            handle_request(server, request, handlers)


def configure_logging() -> None:
    """Log to standard error: Etude's loggers from INFO, and other libraries' from WARNING."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith(("etude", "__main__")))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s", handlers=[handler])


def run_service(main: Callable[[LaunchConfig], None]) -> None:
    """Run `main` until the launcher closes this process's standard input or exits."""
    launch = msgspec.json.decode(sys.argv[1], type=LaunchConfig)
    configure_logging()
    launcher_exited = threading.Event()

    def wait_for_launcher_exit() -> None:
        os.read(0, 1)
        launcher_exited.set()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=wait_for_launcher_exit, daemon=True).start()
    exit_code = 0
    try:
        with contextlib.suppress(SystemExit):
            main(launch)
    except EtudeError as error:
        print(error, file=sys.stderr, flush=True)
        exit_code = KNOWN_ERROR_EXIT_CODE
    if launcher_exited.is_set():
        shutil.rmtree(launch.socket_directory, ignore_errors=True)  # a killed launcher cannot clean up
    # Skip the interpreter's shutdown: all writes are atomic and complete, and unloading torch takes a second.
    os._exit(exit_code)
