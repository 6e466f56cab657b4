"""Launches the policy server with a run's policy, and no robot."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from etude.services.launcher import SERVER_MODULES, launch_services
from etude.services.rpc_clients import ServiceClients
from etude.training.runs import TrainingRun
from etude_core.transport.messages import Acknowledgment, LoadEncoders, Ready, UsePolicy
from etude_core.transport.service import Device


@dataclass(frozen=True)
class StandalonePolicy:
    """A running policy server: the console's clients, and the address at which other clients can connect."""

    clients: ServiceClients
    address: str


@contextlib.contextmanager
def launch_standalone_policy(run: TrainingRun, version: int | None, device: Device) -> Iterator[StandalonePolicy]:
    """Run the policy server with `version` of `run`, or with its active version if that is None."""
    path = run.require_version_path(run.active_version if version is None else version)
    with (
        launch_services(run.workspace, device, {"policy": SERVER_MODULES["policy"]}) as services,
        contextlib.closing(ServiceClients(services, on_event=lambda event: None, on_tick=lambda: None)) as clients,
    ):
        clients.call("policy", LoadEncoders(), Ready)
        clients.call("policy", UsePolicy(path), Acknowledgment)
        yield StandalonePolicy(clients, services.launch_config.get_ipc_address("policy"))
