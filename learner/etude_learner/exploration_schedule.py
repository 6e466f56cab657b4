"""How strongly the robot explores, as a function of its recent outcomes."""

from collections.abc import Sequence
from typing import Any

from etude_core.config.training_config import ExplorationConfig, PerceptionEncoder
from etude_core.schema.robot_spec import PositionActionSpace, RobotSpec
from etude_learner.data.replay_episode import ReplayEpisode
from etude_policy.inference.trajectory_replay import ReferenceTrajectory
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.policy import Policy

RECENT_EPISODE_COUNT = 20
MAX_REFERENCE_TRAJECTORIES = 6
# The scale of the actor's standard deviation, for movements. The search for a first success needs strong noise, which
# would spoil a grasp.
NOISE_SCALES = {"keypoints": 0.3, "layout": 1.0}
# The same for positions. Noise in their velocity accumulates over time, and over the joints at the gripper.
POSITION_NOISE_SCALES = {"keypoints": 0.12, "layout": 0.3}


def get_actor_noise_scale(robot: RobotSpec, encoder: PerceptionEncoder) -> float:
    """Return the scale of the actor's standard deviation."""
    return (POSITION_NOISE_SCALES if isinstance(robot.action_space, PositionActionSpace) else NOISE_SCALES)[encoder]


def get_bc_loss_scale(robot: RobotSpec, encoder: PerceptionEncoder) -> float:
    """Return a factor of the cloning loss that keeps the actor as near to the data, in units of its noise."""
    return (NOISE_SCALES[encoder] / get_actor_noise_scale(robot, encoder)) ** 2 if encoder == "keypoints" else 1.0


def compute_exploration_level(outcomes: Sequence[bool], config: ExplorationConfig) -> float:
    """Return a level in [0, 1] from whether each episode so far succeeded.

    It ramps up over `ramp_episodes`, so that the pretrained policy is tried first, and is 0 with `success_threshold`
    successes among the recent episodes.
    """
    ramp = min(1.0, len(outcomes) / config.ramp_episodes)
    return ramp * max(0.0, 1 - sum(outcomes[-RECENT_EPISODE_COUNT:]) / config.success_threshold)


def _make_reference_trajectory(encoder: LayoutEncoder, episode: ReplayEpisode) -> ReferenceTrajectory:
    assert episode.scene
    start = encoder.compute_kernel_features(episode.encode_observations(encoder))[0]
    poses = episode.trajectory.poses - encoder.compute_pose_offset(episode.scene)
    return ReferenceTrajectory(
        start=tuple(start.tolist()),
        poses=tuple(map(tuple, poses.tolist())),
        velocities=tuple(map(tuple, episode.trajectory.velocities.tolist())),
    )


def schedule_exploration(
    policy: Policy,
    demonstrations: Sequence[ReplayEpisode],
    episodes: Sequence[ReplayEpisode],
    config: ExplorationConfig,
) -> None:
    """Set the exploration in the spec of `policy`, after its task's `demonstrations` and practice `episodes`.

    A pretrained policy can be confidently wrong about a new task, and weak noise never finds the way out. A base
    policy is only ever corrected, so its exploration stays at the minimum.
    """
    outcomes = [episode.trajectory.success for episode in episodes]
    level = 0.0 if policy.spec.base else compute_exploration_level(outcomes, config)
    changes: dict[str, Any] = {"exploration_scale": config.min_scale + (config.max_scale - config.min_scale) * level}
    if isinstance(encoder := policy.observation_encoder, LayoutEncoder) and not policy.spec.base:
        streak = outcomes[-config.failure_streak_threshold :]
        is_failing = len(streak) == config.failure_streak_threshold and not any(streak)
        successes = [episode for episode in (*demonstrations, *episodes) if episode.trajectory.success and is_failing]
        changes["observation_bias_scale"] = config.observation_bias_scale * level
        changes["trajectory_replay_probability"] = config.trajectory_replay_probability * is_failing
        changes["reference_trajectories"] = tuple(
            _make_reference_trajectory(encoder, episode) for episode in successes[-MAX_REFERENCE_TRAJECTORIES:]
        )
    policy.update_spec(**changes)
