"""A rig whose arm and leader are driven by plugins."""

import contextlib
from collections.abc import Iterator

from etude_core.config.rig_config import RigConfig
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.workspace import Workspace
from etude_robot.cameras.stream import CameraSet
from etude_robot.control.clocks import RealTimeClock
from etude_robot.drivers.plugin.arm import connect_devices, make_action_space
from etude_robot.interfaces import Rig
from etude_robot.rigs.backend import RigBackend
from etude_robot.rigs.checks import MISSING_LEADER_RESULT, CheckResult
from etude_robot.rigs.spec_builder import make_base_spec


class PluginRigBackend(RigBackend):
    """The backend of `kind = "plugin"`. It has no device checks, since starting a plugin may enable torque."""

    def make_spec(self, workspace: Workspace, config: RigConfig) -> RobotSpec:
        """Return the spec that the `[joints]` table defines."""
        return make_base_spec(config, tuple(config.joints), make_action_space(config))

    @contextlib.contextmanager
    def open_rig(self, workspace: Workspace, config: RigConfig) -> Iterator[Rig]:
        """Open the cameras, and then start the plugins of the leader and the arm."""
        with contextlib.closing(CameraSet(workspace, config)) as cameras:
            cameras.wait_for_frames()
            with connect_devices(workspace.root, config) as (arm, leader):
                yield Rig(
                    name=config.kind,
                    spec=self.make_spec(workspace, config),
                    clock=RealTimeClock(config.rate_hz),
                    arm=arm,
                    cameras=cameras,
                    teleoperator=leader,
                )

    def check_leaders(self, config: RigConfig) -> Iterator[CheckResult]:
        """Yield a result if there is no `[leader]` table."""
        if not config.leader.source:
            yield MISSING_LEADER_RESULT
