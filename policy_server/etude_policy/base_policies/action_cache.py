"""The velocity that a base policy proposed at each observation of an episode. On a miss, the base is run again."""

import contextlib
import hashlib
from collections.abc import Sequence

import msgspec
import numpy as np

from etude_core.encoders.feature_cache import EpisodeArrayCache
from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.schema.episode_records import Tick
from etude_core.schema.robot_spec import PositionActionSpace, RobotSpec
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Observation
from etude_policy.base_policies.chunk_broker import BaseActionWindow, ChunkBroker
from etude_policy.base_policies.frozen_policy import FrozenPolicy

MAX_POSITION_ERROR_FRACTION = 0.1  # of an axis's range
MAX_NORMALIZED_DELTA = 3.0  # where the limit is 1


def _check_units(source: str, windows: list[BaseActionWindow], robot: RobotSpec) -> None:
    """Reject a base whose targets are far from a demonstration's. Even a poor policy mostly stays near them."""
    space = robot.action_space
    targets = np.array([window.actions[-1] for window in windows])
    errors = np.median(np.abs(targets), 0)
    max_errors = np.full(targets.shape[1], MAX_NORMALIZED_DELTA)
    if isinstance(space, PositionActionSpace) and len(windows) > 1:
        poses = np.array([window.start_pose for window in windows])
        ranges = np.subtract(space.high, space.low)
        errors = np.median(abs(targets[:-1] - poses[1:]), 0)
        errors[list(space.gripper_axes)] = 0
        motionless_errors = np.median(np.abs(np.diff(poses, axis=0)), 0)
        max_errors = np.maximum(
            MAX_POSITION_ERROR_FRACTION * np.maximum(ranges, np.median(ranges)), 2 * motionless_errors
        )
    if (errors > max_errors).any():
        axis = int((errors / max_errors).argmax())
        raise EtudeError(
            f"The base {source} is typically {errors[axis]:.3g} from a demonstration in {space.names[axis]}, "
            "so it is for other units, another order of joints or another robot."
        )


class BaseActionCache(EpisodeArrayCache):
    """Velocities [tick, action_dim], in the action space of `robot`."""

    def __init__(self, workspace: Workspace, base: BasePolicySpec, robot: RobotSpec, device: str) -> None:
        key = hashlib.sha256(msgspec.json.encode([base, robot.action_space])).hexdigest()[:12]
        super().__init__(workspace.cache_directory / "suggestions" / key)
        self._source = base.source
        self._action_space = robot.action_space
        self.frozen_policy = FrozenPolicy(base, robot, workspace.root, device)

    def _build_rows(self, episode: Episode, ticks: Sequence[Tick]) -> np.ndarray:
        header = episode.header
        start = episode.summary.start
        sent_actions = episode.sent_actions
        windows = []
        with contextlib.closing(ChunkBroker(self.frozen_policy.act)) as broker:
            for tick, images in episode.iter_observations(ticks):
                committed_actions = sent_actions[tick.step : tick.step + header.spec.lead_ticks]
                pose = header.spec.action_space.predict_pose(np.array(tick.observed_state), committed_actions)
                observation = Observation(
                    robot=header.robot,
                    episode=header.episode,
                    spec=header.spec,
                    instruction=start.instruction,
                    purpose=start.purpose,
                    seed=start.seed,
                    step=tick.step,
                    images=images,
                    state=tick.observed_state,
                    pose=tuple(pose.tolist()),
                    generation=0,
                    first_step=None,
                )
                broker.submit_observation(observation)
                windows.append(broker.get_action_window(observation, None))
        if start.purpose == "demonstration":
            _check_units(self._source, windows, header.spec)
        return np.array([window.compute_base_action(self._action_space) for window in windows])
