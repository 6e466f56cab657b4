"""Runs the policy server, the reward server and the learner for paired robots on other machines."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from etude.services.launcher import SERVER_MODULES, ServiceProcesses, launch_services
from etude.services.rpc_clients import ServiceClients
from etude.services.supervisor import ProcessSupervisor
from etude.sync.server import make_sync_handlers
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Hello, Ready, ServiceRole
from etude_core.transport.pairing import HostAddress, HostKeys, Pairing
from etude_core.transport.service import Device, handle_request
from etude_core.transport.sockets import Server

POLL_INTERVAL_S = 0.1  # between checks of the service processes, when no request comes sooner


class Host:
    """A host whose services are ready. `devices` has each service's device, and `pairing_code` admits a robot."""

    def __init__(self, services: ServiceProcesses, address: HostAddress, keys: HostKeys) -> None:
        with contextlib.closing(ServiceClients(services, on_event=lambda event: None, on_tick=lambda: None)) as clients:
            self.devices = {role: clients.call(role, Hello(), Ready).device for role in SERVER_MODULES}
        self.pairing_code = keys.pairing_code
        self._services = services
        self._sync_server = Server(address.get_url("depot"), keys)

    def serve_forever(self, on_service_exit: Callable[[ServiceRole, Path], None]) -> NoReturn:
        """Answer synchronization requests and restart exited services. The callback gets each one's role and log."""
        supervisor = ProcessSupervisor(self._services)
        handlers = make_sync_handlers(self._services.launch_config.workspace.root, supervisor.get_health)
        while True:
            if request := self._sync_server.receive(POLL_INTERVAL_S):
                handle_request(self._sync_server, request, handlers)
            previous_counts = supervisor.restart_counts.copy()
            supervisor.restart_exited_services()
            for role in supervisor.restart_counts - previous_counts:
                on_service_exit(role, self._services.get_log_path(role))


@contextlib.contextmanager
def launch_host(workspace: Workspace, address: HostAddress, device: Device) -> Iterator[Host]:
    """Start the services on `address`. Raise `EtudeError` if `workspace` is a robot's."""
    if workspace.rig_config_path.exists() or Pairing.load(workspace.root):
        raise EtudeError(f"{workspace.root} is a rig's workspace; give the host a --workspace of its own.")
    keys = HostKeys.load_or_create(workspace.root)
    with launch_services(workspace, device, SERVER_MODULES, listen_address=address) as services:
        yield Host(services, address, keys)
