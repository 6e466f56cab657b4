"""Robots and episodes that several test files share."""

import numpy as np

from etude_core.schema.episode_records import (
    ControllerInputs,
    EpisodeHeader,
    EpisodeSummary,
    MotionRecord,
    StartCommand,
    Tick,
)
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, PositionActionSpace, RobotSpec

JOINTS = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in range(6))
BIMANUAL = RobotSpec(
    kind="bimanual",
    rate_hz=30.0,
    cameras=(CameraSpec("top", 64, 48), CameraSpec("side", 48, 48)),
    state_names=JOINTS,
    action_space=PositionActionSpace(JOINTS, (-1.0,) * 12, (1.0,) * 12, (0.02,) * 12),
    chunk_ticks=8,
    lead_ticks=6,
)
SLIDER = RobotSpec(
    kind="slider",
    rate_hz=10.0,
    cameras=(CameraSpec("eye", 32, 32),),
    state_names=("x",),
    action_space=DeltaActionSpace(("x",), (0.1,)),
    chunk_ticks=4,
    lead_ticks=1,
)
INSTRUCTION = Instruction.parse("move to the right")


def make_start_command(purpose="practice", max_steps=1000, seed=0):
    """Return a `StartCommand` for `INSTRUCTION`."""
    return StartCommand(instruction=INSTRUCTION, purpose=purpose, series="series", max_steps=max_steps, seed=seed)


def render_slider_frame(camera, position):
    """Return RGB uint8 [height, width, 3] with a bright bar whose column encodes `position` in [-1, 1]."""
    image = np.full((camera.height, camera.width, 3), 40, np.uint8)
    column = int((np.clip(position, -1, 1) + 1) / 2 * (camera.width - 8))
    image[:, column : column + 8] = 220
    return image


def write_episode(
    store, name, actions, outcome="success", termination_reason="success", start_command=None, operator_steps=()
):
    """Store and return an episode of `SLIDER` with a frame at every tick. `operator_steps` are takeover steps."""
    writer = store.create_writer(
        EpisodeHeader(episode=name, robot="robot", spec=SLIDER, generation=0, scene_seed=None, start_time=0.0)
    )
    position = 0.0
    for step, action in enumerate([*actions, None]):
        motion = (
            None
            if action is None
            else MotionRecord("operator" if step in operator_steps else "policy", (9.0,), (action,))
        )
        observed = step % SLIDER.chunk_ticks == 0 or action is None
        tick = Tick(
            inputs=ControllerInputs(step / 10, (position,), step / 10),
            mode="running",
            step=step,
            motion=motion,
            observed=observed,
            frame_times={"eye": step / 10},
        )
        writer.add_tick(tick, {"eye": render_slider_frame(SLIDER.cameras[0], position)})
        position += 0.1 * (action or 0)
    writer.finalize_episode(
        EpisodeSummary(
            episode=name,
            start=start_command or make_start_command(),
            scene_seed=None,
            outcome=outcome,
            termination_reason=termination_reason,
            step_count=len(actions),
            duration_s=len(actions) / 10,
            operator_steps=0,
        )
    )
    return store.load(name)
