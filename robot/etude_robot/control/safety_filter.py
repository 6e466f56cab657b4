"""The safety filter. Every action of a policy, an operator or a reset passes it, and it needs no other process."""

import numpy as np
from msgspec.structs import replace

from etude_core.schema.episode_records import ControllerInputs
from etude_core.schema.robot_spec import PositionActionSpace, RobotSpec, Vector
from etude_robot.control.safety_filter_factory import make_clearance_filter

MAX_STATE_AGE_S = 0.25  # also the longest interval between two ticks of a moving arm


def detect_fault(inputs: ControllerInputs, spec: RobotSpec) -> str | None:
    """Return the reason why the arm must not move: a device fault, or an invalid or stale state. Else None."""
    if inputs.fault:
        return inputs.fault
    if len(inputs.state) != len(spec.state_names) or not np.isfinite(inputs.state).all():
        return "The arm reported a state that is incomplete or not finite."
    if not inputs.time - inputs.state_time <= MAX_STATE_AGE_S:
        return f"The arm has reported nothing for {inputs.time - inputs.state_time:.2f} s."
    return None


def filter_action(
    spec: RobotSpec, proposed: Vector, previous: np.ndarray, speed_scale: np.ndarray | float = 1.0
) -> np.ndarray | None:
    """Return the action [action_dim] nearest to `proposed` within the position, speed and clearance limits.

    `previous` is the action of the previous tick, and `speed_scale` the usable fraction of the speed limit. Returns
    None if `proposed` has the wrong length or is not finite.
    """
    if len(proposed) != len(spec.action_space.names) or not np.isfinite(proposed).all():
        return None
    space = spec.action_space
    if spec.workcell and isinstance(space, PositionActionSpace):
        # An industrial arm outside its range is not moved back into it, since nothing commanded that motion.
        space = replace(space, low=tuple(np.minimum(space.low, previous)), high=tuple(np.maximum(space.high, previous)))
    action = space.limit_action(np.array(proposed), previous, speed_scale)
    clearance_filter = make_clearance_filter(spec)
    return clearance_filter.clamp_to_clearance(action, previous) if clearance_filter else action
