"""`etude init`: writes a workspace's `rig.toml` from the templates."""

from argparse import Namespace
from importlib.resources import files
from string import Template

from etude.cli.output import print_result
from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace

_EMULATED_BOX_SETTINGS = {
    "fanuc-emulated": "tool_mm = [0, 0, 150]\nx_mm = [400, 700]\ny_mm = [-160, 160]\nz_mm = [-325, -100]",
    "flexiv-emulated": "tool_mm = [0, 0, 150]\nx_mm = [450, 750]\ny_mm = [-260, 60]\nz_mm = [5, 230]",
}
_PLACEHOLDER_BOX_SETTINGS = (
    "# tool_mm = [x, y, z]\n# x_mm = [lowest, highest]\n# y_mm = [lowest, highest]\n# z_mm = [lowest, highest]"
)


def _render_rig_config(rig_name: str) -> str:
    kind = rig_name.split("-")[0]
    suffix = "-emulated" * rig_name.endswith("-emulated")
    template_names = {"sim": ["sim"], "so101": ["so101"], "koch": ["koch", rig_name]}.get(
        kind, ["cell", rig_name, f"cell-devices{suffix}"]
    )
    text = "\n".join(
        (files("etude") / "templates" / f"{name}.toml").read_text("utf-8") for name in [*template_names, "keys"]
    )
    return Template(text).substitute(kind=kind, box=_EMULATED_BOX_SETTINGS.get(rig_name, _PLACEHOLDER_BOX_SETTINGS))


def _get_next_command(rig_name: str) -> str:
    if rig_name.endswith("-emulated"):
        return f"emulate {rig_name.removesuffix('-emulated')}"
    return "calibrate ports" if rig_name == "koch-bimanual" else "doctor"


def _write_emulator_calibration(workspace: Workspace) -> None:
    from etude_robot.emulators.koch.initial_state import ARM_NAMES, make_calibration

    for arm in ARM_NAMES:
        calibration = make_calibration(arm)
        calibration.save(workspace.calibration_store.directory / f"{arm}.json")
        # The nominal geometry is exact for the emulated arms.
        workspace.calibration_store.write(f"{arm}.geometry", calibration.compute_nominal_geometry())


def run(arguments: Namespace) -> None:
    """Write the `rig.toml` of `arguments.rig`. An existing file is never overwritten."""
    workspace = Workspace(arguments.workspace)
    if workspace.rig_config_path.exists():
        raise EtudeError(f"{workspace.rig_config_path} exists already; edit it, or pass another --workspace.")
    if arguments.rig == "koch-emulated":
        _write_emulator_calibration(workspace)
    write_atomically(workspace.rig_config_path, _render_rig_config(arguments.rig).encode())
    print_result(
        arguments,
        f"Wrote {workspace.rig_config_path}.",
        _get_next_command(arguments.rig),
        rig_file=str(workspace.rig_config_path),
    )
