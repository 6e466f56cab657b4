"""A lock-step robot with negligible cost: a dot that must reach a goal in the unit square."""

import numpy as np

from etude_core.schema.episode_records import SceneSeed
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, RobotSpec
from etude_core.transport.service import LaunchConfig, run_service
from etude_robot.control.clocks import LockStepClock
from etude_robot.control.loop import ControlLoop
from etude_robot.interfaces import ArmReading, Frame, Rig

IMAGE_SIZE_PX = 32
ACTION_SCALE = 0.004  # fraction of the image's side per tick
SPEC = RobotSpec(
    kind="dot",
    rate_hz=60,
    cameras=(CameraSpec("eye", IMAGE_SIZE_PX, IMAGE_SIZE_PX),),
    state_names=("x", "y"),
    action_space=DeltaActionSpace(("x", "y"), (ACTION_SCALE, ACTION_SCALE)),
    chunk_ticks=12,
    lead_ticks=1,
)


class DotRobot:
    """Implements the arm, the cameras, the simulated scene and the scripted demonstrator."""

    fault = None

    def __init__(self, clock: LockStepClock) -> None:
        self._clock = clock
        self.reset_scene(SceneSeed("", 0))

    def reset_scene(self, scene_seed: SceneSeed) -> None:
        """Return the dot to its start and sample a goal."""
        self._position = np.full(2, 0.05)
        self._goal = np.random.default_rng(scene_seed.seed).uniform(0.7, 0.9, 2)

    def check_success(self) -> bool:
        """Return whether the dot is at the goal."""
        return bool(abs(self._goal - self._position).max() < 0.03)

    def read(self) -> ArmReading:
        """Return the position [2]."""
        return ArmReading(self._position, self._clock.now())

    def get_state_at(self, time: float) -> np.ndarray:
        """Return the position [2], which is constant within a tick."""
        return self._position

    def send(self, action: np.ndarray) -> None:
        """Move by `action` [2] in [-1, 1]."""
        self._position = (self._position + ACTION_SCALE * action).clip(0, 0.95)

    def capture_frames(self, required: bool) -> dict[str, Frame]:
        """Render the dot in red and the goal in green, if `required`."""
        if not required:
            return {}
        image = np.full((IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3), 60, np.uint8)
        for channel, (x, y) in enumerate((IMAGE_SIZE_PX * np.array([self._position, self._goal])).astype(int)):
            image[y : y + 3, x : x + 3, channel] = 250
        return {"eye": Frame(image, self._clock.now())}

    def get_action(self) -> np.ndarray:
        """Return the demonstrator's action [2], which points at the goal."""
        return (self._goal - self._position) / abs(self._goal - self._position).max()

    def mirror_action(self, action: np.ndarray | None) -> None:
        """Do nothing: a scripted demonstrator has no leader arm."""

    def disable_torque(self, interrupted: bool) -> bool:
        """Report success, since there are no motors."""
        return True


def main(launch: LaunchConfig) -> None:
    dot = DotRobot(clock := LockStepClock(SPEC.rate_hz))
    ControlLoop(
        Rig(name="dot", spec=SPEC, clock=clock, arm=dot, cameras=dot, teleoperator=dot, scene=dot), launch
    ).run()


if __name__ == "__main__":
    run_service(main)
