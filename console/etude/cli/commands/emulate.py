import contextlib
import importlib
import json
import socket
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from etude.cli.output import print_event
from etude_core.config.rig_config import load_rig_config
from etude_core.config.rigs.industrial import FanucSettings
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_robot.sim.headless_rendering import use_headless_rendering

# By the rig's name on the command line. Each module has a `run_emulator` function.
EMULATOR_MODULES = {
    "koch": "etude_robot.emulators.koch.main",
    "fanuc": "etude_robot.emulators.fanuc.main",
    "flexiv": "etude_robot.emulators.flexiv.main",
}


def _is_emulator_running(symlink_path: Path) -> bool:
    """Return whether a socket under `symlink_path` accepts a connection. A killed emulator leaves stale ones."""
    for path in filter(Path.is_socket, symlink_path.resolve().iterdir()):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                return True
    return False


def _get_rig_options(arguments: Namespace, workspace: Workspace) -> tuple[object, ...]:
    """Return the rig's extra `run_emulator` arguments. A FANUC's dialect and ports default to the rig file's."""
    if arguments.rig != "fanuc":
        if arguments.dialect or arguments.ports:
            raise EtudeError("--dialect and --ports are for `etude emulate fanuc` only.")
        return (arguments.sdk,) if arguments.rig == "flexiv" else ()
    fanuc = load_rig_config(workspace.rig_config_path).fanuc if workspace.rig_config_path.exists() else FanucSettings()
    return arguments.dialect or fanuc.dialect, arguments.ports or (fanuc.stream_port, fanuc.rmi_port)


def run(arguments: Namespace) -> None:
    """Run the emulator of `arguments.rig` until it is interrupted."""
    with use_headless_rendering():
        run_emulator = importlib.import_module(EMULATOR_MODULES[arguments.rig]).run_emulator

    # A rig file reaches the emulator through this symlink to its temporary device directory.
    workspace = Workspace(arguments.workspace)
    symlink_path = workspace.root / "emulator" if workspace.rig_config_path.exists() else None
    if symlink_path and symlink_path.exists() and (not symlink_path.is_symlink() or _is_emulator_running(symlink_path)):
        raise EtudeError(f"{symlink_path} exists already; is an emulator running for this workspace?")

    def emit_reply(fields: Mapping[str, object]) -> None:
        text = "\n".join(
            f"{key} {value if isinstance(value, str) else json.dumps(value)}" for key, value in fields.items()
        )
        if "cameras" in fields:
            text += "\nReady. Type help for the commands, and run `etude doctor` in another terminal."
        print_event(arguments.json, text, **fields)

    width, height = arguments.size
    with contextlib.suppress(KeyboardInterrupt):
        run_emulator(symlink_path, width, height, emit_reply, *_get_rig_options(arguments, workspace))
