"""A Meta-World task that runs in real time."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import RobotSpec, compute_chunk_ticks
from etude_core.storage.workspace import Workspace
from etude_robot.control.clocks import RealTimeClock
from etude_robot.interfaces import Rig
from etude_robot.rigs.backend import RigBackend
from etude_robot.rigs.spec_builder import compute_lead_ticks
from etude_robot.sim.headless_rendering import use_headless_rendering
from etude_robot.teleop.keyboard_jog import KeyboardJog


class SimRigBackend(RigBackend):
    """The backend of `kind = "sim"`. MuJoCo is imported on first use, after the renderer is selected."""

    def make_spec(self, workspace: Workspace, config: RigConfig) -> RobotSpec:
        """Return the simulated robot's spec with the cameras, rate and latency of `config`."""
        with use_headless_rendering():
            from etude_robot.sim.metaworld.environment import make_robot_spec
        camera_names = ("corner", "wrist") if config.wrist_camera else ("corner",)
        return replace(
            make_robot_spec(camera_names),
            rate_hz=config.rate_hz,
            chunk_ticks=compute_chunk_ticks(config.rate_hz),
            lead_ticks=compute_lead_ticks(config),
        )

    @contextlib.contextmanager
    def open_rig(self, workspace: Workspace, config: RigConfig) -> Iterator[Rig]:
        """Create the environment of `config.task`, with the keyboard as its teleoperator."""
        with use_headless_rendering():
            from etude_robot.sim.metaworld.environment import TASK_NAMES, MetaWorldEnvironment

            if config.task.lower() not in TASK_NAMES:
                raise EtudeError(f"rig.toml: task is {config.task!r}; allowed: {', '.join(TASK_NAMES)}.")
            clock = RealTimeClock(config.rate_hz)
            spec = self.make_spec(workspace, config)
            environment = MetaWorldEnvironment(clock, config.task.lower(), [camera.name for camera in spec.cameras])
        keyboard_jog = KeyboardJog(spec.action_space.names, clock)
        yield Rig(
            name=config.kind,
            spec=spec,
            clock=clock,
            arm=environment,
            cameras=environment,
            teleoperator=keyboard_jog,
            scene=environment,
            jog_axis=keyboard_jog.jog_axis,
        )
