"""`etude doctor`: checks the workspace, the devices and the services, and lists the results."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator

from etude import diagnostics
from etude.cli.output import print_event, print_result
from etude.services.event_loop import DEFAULT_ENCODER
from etude.services.launcher import SERVER_MODULES, SERVICE_NAMES, launch_services
from etude.services.rpc_clients import ServiceClients
from etude.session.operator_session import ROBOT_MODULES
from etude.training import runs
from etude.ui.input_devices import open_input_devices
from etude.ui.keyboard import Keyboard
from etude_core.config.rig_config import RigConfig, load_rig_config
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Hello, Ready
from etude_core.transport.pairing import Pairing
from etude_robot.rigs.checks import CheckResult, run_check


def _check_keys(workspace: Workspace, config: RigConfig) -> str:
    Keyboard(config.keys.terminal)
    with open_input_devices(workspace, config.keys, lambda press: None):
        return ", ".join(
            ["terminal", *["pedal"] * bool(config.keys.pedal_device), *["global"] * bool(config.keys.global_hotkeys)]
        )


def _check_services(arguments: Namespace, workspace: Workspace, config: RigConfig) -> str:
    """Start the services and name their devices. A real robot is not started: that would enable its torque."""
    with (
        launch_services(
            workspace,
            arguments.device,
            SERVER_MODULES | (ROBOT_MODULES if config.is_simulated else {}),
            allow_remote=True,
        ) as services,
        contextlib.closing(ServiceClients(services, lambda event: None, lambda: None)) as clients,
    ):
        descriptions = [
            f"{SERVICE_NAMES[role]} on {clients.call(role, Hello(), Ready).device}"
            for role in services.launch_config.roles
        ]
        return "; ".join(descriptions) + ", at the host" * services.launch_config.paired


def _check_encoders(workspace: Workspace) -> str:
    encoder = workspace.get_encoder_spec(DEFAULT_ENCODER)
    encoder.download_weights(workspace.cache_directory)
    return f"{encoder.image.name} and {encoder.text.name}"


def _run_checks(arguments: Namespace, workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
    yield CheckResult("rig.toml", "ok", f"{config.kind} at {config.rate_hz:g} Hz")
    yield diagnostics.check_disk_space(workspace)
    yield run_check("keys", lambda: _check_keys(workspace, config))
    yield from diagnostics.check_devices(workspace, config)
    yield run_check("services", lambda: _check_services(arguments, workspace, config))
    if not Pairing.load(workspace.root):
        yield run_check("encoders", lambda: _check_encoders(workspace))
    policy = run_check("policy", lambda: runs.require_pretraining(workspace).model)
    yield policy if policy.status == "ok" else CheckResult(policy.name, "todo", policy.text)


def run(arguments: Namespace) -> int:
    """Print each check's result. Return the exit code: 1 if a check failed, else 0."""
    workspace = Workspace(arguments.workspace)
    statuses = {}
    for result in _run_checks(arguments, workspace, load_rig_config(workspace.rig_config_path)):
        fields = {"name": result.name, "status": result.status, "text": result.text}
        print_event(arguments.json, f"{result.status:5}{result.name:26}{result.text}", event="check", **fields)
        statuses[result.name] = result.status
    failure_count = list(statuses.values()).count("fail")
    next_command = (
        "doctor" if failure_count else "practice" if statuses["policy"] == "ok" else 'record --instruction "…"'
    )
    print_result(
        arguments,
        f"{failure_count} to fix." if failure_count else "Nothing is wrong.",
        next_command,
        failed=failure_count,
    )
    return int(bool(failure_count))
