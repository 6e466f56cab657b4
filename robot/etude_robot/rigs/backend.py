"""The interface that each kind of rig implements."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from etude_core.config.rig_config import RigConfig
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.workspace import Workspace
from etude_robot.interfaces import Rig
from etude_robot.rigs.checks import CheckResult


class RigBackend(Protocol):
    """Describes, opens and checks one kind of rig. A backend that subclasses this protocol has no checks by default."""

    def make_spec(self, workspace: Workspace, config: RigConfig) -> RobotSpec:
        """Return the spec of the robot that `config` describes, without opening a device."""

    def open_rig(self, workspace: Workspace, config: RigConfig) -> AbstractContextManager[Rig]:
        """Connect the devices for the duration of the context. Torque may be enabled, but nothing moves."""

    def run_checks(self, workspace: Workspace, config: RigConfig) -> Iterable[CheckResult]:
        """Check the arms for `etude doctor`. Devices are only read: nothing is enabled or reset."""
        return ()

    def check_leaders(self, config: RigConfig) -> Iterable[CheckResult]:
        """Return a result if teleoperation requires a leader arm that is not configured. Opens no device."""
        return ()

    def check_geometry(self, workspace: Workspace, config: RigConfig) -> Iterable[CheckResult]:
        """Return a result for each arm that must be measured before a policy drives it. Opens no device."""
        return ()
