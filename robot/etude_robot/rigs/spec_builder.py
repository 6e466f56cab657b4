"""The fields of a `RobotSpec` that every kind of rig derives from `rig.toml` in the same way."""

import math

from etude_core.config.rig_config import RigConfig
from etude_core.schema.robot_spec import CameraSpec, PositionActionSpace, RobotSpec, compute_chunk_ticks


def compute_lead_ticks(config: RigConfig) -> int:
    """Return `policy_latency_ms` in ticks, rounded up."""
    return math.ceil(config.policy_latency_ms / 1000 * config.rate_hz)


def make_base_spec(config: RigConfig, state_names: tuple[str, ...], action_space: PositionActionSpace) -> RobotSpec:
    """Return a spec with the cameras and timing of `config`, the default decision period and no geometric limits."""
    return RobotSpec(
        kind=config.kind,
        rate_hz=config.rate_hz,
        cameras=tuple(CameraSpec(name, camera.width, camera.height) for name, camera in config.cameras.items()),
        state_names=state_names,
        action_space=action_space,
        chunk_ticks=compute_chunk_ticks(config.rate_hz),
        lead_ticks=compute_lead_ticks(config),
    )
