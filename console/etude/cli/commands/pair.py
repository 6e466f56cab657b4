"""`etude pair`: makes the workspace use the models of a host that runs `etude serve`."""

import contextlib
import re
import secrets
import socket
from argparse import Namespace

from etude.cli.output import print_result
from etude.sync.client import SyncClient
from etude.training.runs import get_latest_pretraining
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.pairing import DEFAULT_PORT, HOST_SERVICES, HostAddress, Pairing

_ADDRESS_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9][a-z0-9_.-]*))(?::(?P<port>[0-9]{1,5}))?")


def _parse_host_address(text: str) -> HostAddress:
    match = _ADDRESS_PATTERN.fullmatch(text.strip().lower())
    if not match or not 0 < (port := int(match["port"] or DEFAULT_PORT)) <= 2**16 - len(HOST_SERVICES):
        raise EtudeError(f"{text!r} is not HOST or HOST:PORT.")
    return HostAddress(match["ipv6"] or match["name"], port)


def _generate_robot_name() -> str:
    hostname = re.sub(r"[^a-z0-9]", "", socket.gethostname().lower())[:20]
    return f"{hostname}{secrets.token_hex(2)}"


def run(arguments: Namespace) -> None:
    """Synchronize with the host and save the pairing, or remove the pairing with `--off`."""
    workspace = Workspace(arguments.workspace)
    if arguments.off:
        with workspace.acquire_lock():
            Pairing.get_path(workspace.root).unlink(missing_ok=True)
        print_result(arguments, "This workspace runs its own services now.", "doctor")
        return
    if not (arguments.host and arguments.code):
        raise EtudeError("Give the host and the code that `etude serve` prints, or --off.")
    if not workspace.rig_config_path.exists():
        raise EtudeError(f"{workspace.root} has no rig.toml; run `etude init`, or pass --workspace.")
    pairing = Pairing.from_code(_parse_host_address(arguments.host), _generate_robot_name(), arguments.code)
    with workspace.acquire_lock(), contextlib.closing(SyncClient(workspace.root, pairing)) as sync_client:
        sync_client.run_initial_sync()
        pairing.save(workspace.root)
    next_command = "practice" if get_latest_pretraining(workspace) else "doctor"
    print_result(arguments, f"Paired with {arguments.host} as {pairing.robot}.", next_command, robot=pairing.robot)
