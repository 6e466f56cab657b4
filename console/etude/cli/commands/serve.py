"""`etude serve`: hosts the models for paired robots, or serves the policy in openpi's protocol."""

import contextlib
import os
import shlex
import socket
from argparse import Namespace
from pathlib import Path

from etude.cli.output import print_event
from etude.services.launcher import SERVICE_NAMES
from etude.services.standalone_host import launch_host
from etude.services.standalone_policy import launch_standalone_policy
from etude.training.runs import TrainingRun
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import ServiceRole
from etude_core.transport.openpi_protocol import API_KEY_ENV_VAR
from etude_core.transport.pairing import DEFAULT_PORT, HOST_SERVICES, HostAddress
from etude_policy.serving.openpi_server import OpenpiServer, require_api_key_unless_loopback

WILDCARD_ADDRESS = "0.0.0.0"
DEFAULT_OPENPI_PORT = 8000


def _format_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _serve_policy(arguments: Namespace) -> None:
    host = arguments.host or "127.0.0.1"
    port = DEFAULT_OPENPI_PORT if arguments.port is None else arguments.port
    api_key = os.environ.get(API_KEY_ENV_VAR, "")
    require_api_key_unless_loopback(host, api_key)
    training_run = TrainingRun.load(Workspace(arguments.workspace), arguments.instruction)
    instruction = training_run.require_complete_instruction()
    robot_spec = training_run.load_robot_spec()
    with (
        launch_standalone_policy(training_run, arguments.version, arguments.device) as policy,
        OpenpiServer(policy.address, robot_spec, instruction, api_key).serve_clients(host, port) as bound_port,
    ):
        url = f"ws://{_format_endpoint(host, bound_port)}"
        text = f'Serving "{instruction.text}" at {url}; Ctrl-C stops it.'
        print_event(arguments.json, text, event="serving", url=url)
        with contextlib.suppress(KeyboardInterrupt):
            policy.clients.wait_until(lambda: False)


def _resolve_listen_address(host: str | None, port: int | None) -> HostAddress:
    port = DEFAULT_PORT if port is None else port
    if not 0 < port <= 2**16 - len(HOST_SERVICES):
        raise EtudeError(
            f"--port must leave room for {len(HOST_SERVICES)} ports in a row, and cannot be 0; got {port}."
        )
    try:
        return HostAddress(str(socket.getaddrinfo(host or WILDCARD_ADDRESS, None)[0][4][0]), port)
    except (OSError, UnicodeError) as error:
        raise EtudeError(f"--host {host!r} is not an address.") from error


def _serve_host(arguments: Namespace) -> None:
    if arguments.instruction is not None or arguments.version is not None:
        raise EtudeError("--instruction and --version are for `etude serve policy`; each robot chooses its own.")
    address = _resolve_listen_address(arguments.host, arguments.port)

    def print_service_exit(role: ServiceRole, log_path: Path) -> None:
        print_event(arguments.json, f"The {SERVICE_NAMES[role]} died; see {log_path}.", event="died", role=role)

    with launch_host(Workspace(arguments.workspace), address, arguments.device) as host:
        hostname = socket.gethostname() if address.host in (WILDCARD_ADDRESS, "::") else arguments.host
        command = f"etude pair {shlex.quote(_format_endpoint(hostname, address.port))} {host.pairing_code}"
        text = f"Serving on {host.devices['policy']}; Ctrl-C stops it. Run this once in each robot's workspace:"
        print_event(arguments.json, f"{text}\n{command}", event="serving", pair=command, devices=host.devices)
        with contextlib.suppress(KeyboardInterrupt):
            host.serve_forever(print_service_exit)


def run(arguments: Namespace) -> None:
    """Serve until the process is interrupted."""
    if arguments.service:
        _serve_policy(arguments)
    else:
        _serve_host(arguments)
