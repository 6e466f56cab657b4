"""Selects the backend for a workspace's `rig.toml`, to describe the robot or to connect its devices."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import msgspec

from etude_core.config.rig_config import RigKind, load_rig_config
from etude_core.schema.robot_spec import RobotSpec, compute_chunk_ticks
from etude_core.storage.workspace import Workspace
from etude_core.transport.service import RobotOptions
from etude_robot.interfaces import Rig
from etude_robot.rigs.backend import RigBackend
from etude_robot.rigs.industrial import IndustrialRigBackend
from etude_robot.rigs.koch import KochRigBackend
from etude_robot.rigs.plugin import PluginRigBackend
from etude_robot.rigs.sim import SimRigBackend

RIG_BACKENDS: Mapping[RigKind, RigBackend] = {
    "koch": KochRigBackend(),
    "fanuc": IndustrialRigBackend(),
    "flexiv": IndustrialRigBackend(),
    "plugin": PluginRigBackend(),
    "sim": SimRigBackend(),
}


def _apply_options(spec: RobotSpec, options: RobotOptions | None) -> RobotSpec:
    if options is None:
        return spec
    return msgspec.structs.replace(spec, chunk_ticks=compute_chunk_ticks(spec.rate_hz, options.decision_period_s))


def load_robot_spec(workspace: Workspace, options: RobotOptions | None = None) -> RobotSpec:
    """Return the spec of the workspace's robot, with the decision period of `options`. Opens no device."""
    config = load_rig_config(workspace.rig_config_path)
    return _apply_options(RIG_BACKENDS[config.kind].make_spec(workspace, config), options)


@contextlib.contextmanager
def open_rig(workspace: Workspace, options: RobotOptions | None = None) -> Iterator[Rig]:
    """Connect the workspace's devices for the duration of the context, with the decision period of `options`."""
    config = load_rig_config(workspace.rig_config_path)
    with RIG_BACKENDS[config.kind].open_rig(workspace, config) as rig:
        yield dataclasses.replace(rig, spec=_apply_options(rig.spec, options))
