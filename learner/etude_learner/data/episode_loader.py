"""Joins stored episodes with their visual inputs, their base actions and their reward's progress."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from etude_core.config.training_config import PerceptionConfig
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.frame_cache import FrameCache
from etude_core.errors import EtudeError
from etude_core.nn.arm_segmenter import ArmSegmenter
from etude_core.schema.episode_records import Tick
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.episode_store import Episode
from etude_core.storage.model_files import has_optional_model
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import EpisodeScores, ScoreEpisode
from etude_core.transport.sockets import Client
from etude_learner.data.replay_episode import ReplayEpisode
from etude_learner.data.trajectory import Trajectory, select_phase_ticks
from etude_learner.rewards.scene_change import align_scene_changes
from etude_policy.base_policies.action_cache import BaseActionCache
from etude_policy.models.layout_encoder import SceneRegistration
from etude_policy.models.observation_encoder import ObservationEncoder, PerceptionInputs

SCORING_TIMEOUT_S = 120.0  # enough to rebuild a long episode's features from its video


class TrajectoryView(NamedTuple):
    """A trajectory, and the row of each of its observations in its episode's arrays."""

    trajectory: Trajectory
    rows: list[int]


@dataclass(frozen=True)
class FeaturizedEpisode:
    """An episode with one row of inputs for each of `ticks`. The frames, which are large, are read on demand."""

    episode: Episode
    instruction: Instruction
    text_embedding: np.ndarray
    ticks: list[Tick]
    views: list[TrajectoryView]  # the first starts at the episode's first tick
    visual_cache: FeatureCache | FrameCache
    progress: np.ndarray | None
    base_actions: np.ndarray | None
    object_positions: np.ndarray | None  # [prompt image, camera, 2]
    scene_changes: np.ndarray | None

    def load_inputs(self) -> PerceptionInputs:
        """Return the encoder's inputs for all of `ticks`."""
        return PerceptionInputs(
            task_digest=self.instruction.task_digest,
            text_embedding=self.text_embedding,
            visual=self.visual_cache.get(self.episode, self.ticks),
            object_positions=self.object_positions,
            base_actions=self.base_actions,
        )

    def make_replay_episodes(self, encoder: ObservationEncoder[Any]) -> Iterator[ReplayEpisode]:
        """Yield each of the episode's trajectories, encoded by `encoder`."""
        inputs = self.load_inputs()
        scene = encoder.register_scene(inputs)
        static_features = encoder.encode_static_features(scene, inputs)
        registration = scene if isinstance(scene, SceneRegistration) else None
        for trajectory, rows in self.views:
            scene_changes = None
            if registration and self.scene_changes is not None:
                scene_changes = align_scene_changes(self.scene_changes[rows], registration.shift)
            yield ReplayEpisode(
                name=self.episode.header.episode,
                trajectory=trajectory,
                static_features=static_features[rows],
                progress=None if self.progress is None else self.progress[rows],
                scene=registration,
                scene_changes=scene_changes,
            )


@dataclass(frozen=True)
class EpisodeSources:
    """The workspace, and the models that annotate its episodes."""

    workspace: Workspace
    feature_cache: FeatureCache
    reward_client: Client


class EpisodeLoader:
    """Loads episodes for one policy: with its robot, its perception, its reward model and its base."""

    def __init__(
        self,
        sources: EpisodeSources,
        robot: RobotSpec,
        perception: PerceptionConfig,
        reward_model: str | None,
        base_action_cache: BaseActionCache | None,
    ) -> None:
        self._sources = sources
        self._robot = robot
        self._reward_model = reward_model
        self._base_action_cache = base_action_cache
        self._visual_cache: FeatureCache | FrameCache = sources.feature_cache
        self._segmenter: ArmSegmenter | None = None
        if perception.encoder == "keypoints":
            self._visual_cache = FrameCache(
                sources.workspace.cache_directory, perception.image_size_px, perception.crops
            )
        elif reward_model and has_optional_model(path := sources.workspace.get_arm_segmenter_path(reward_model)):
            self._segmenter = ArmSegmenter.load(path, sources.feature_cache.encoders.spec)  # a plugin has none

    def load_episode(
        self,
        episode: Episode,
        instruction: Instruction | None = None,
        allow_phases: bool = False,
        is_scored: bool = True,
    ) -> FeaturizedEpisode | None:
        """Return None for an episode that is discarded or unlabeled, or that ended before any decision took effect.

        `instruction` replaces the episode's own. `allow_phases` uses the frames between its decisions too.
        Without `is_scored`, the episode has no progress.
        """
        name = episode.header.episode
        if not episode.summary.is_labeled or not episode.observed_ticks:
            return None
        if differences := episode.header.spec.describe_differences(self._robot):
            raise EtudeError(f"Episode {name} is of another robot, with {differences}; label it discarded.")
        phases = [episode.observed_ticks]
        if allow_phases and isinstance(self._visual_cache, FrameCache) and not self._base_action_cache:
            phases = select_phase_ticks(episode, self._robot.chunk_ticks)
        tick_ids = {id(tick) for phase in phases for tick in phase}
        ticks = [tick for tick in episode.ticks if id(tick) in tick_ids]
        row_by_tick_id = {id(tick): row for row, tick in enumerate(ticks)}
        views = [
            TrajectoryView(trajectory, [row_by_tick_id[id(phase[index])] for index in trajectory.observation_indices])
            for phase in phases
            if (trajectory := Trajectory.from_episode(episode, self._robot, phase))
        ]
        if not views:
            return None
        instruction = instruction or episode.summary.start.instruction
        feature_cache = self._sources.feature_cache
        return FeaturizedEpisode(
            episode=episode,
            instruction=instruction,
            text_embedding=feature_cache.encoders.encode_text(instruction.encoder_text),
            ticks=ticks,
            views=views,
            visual_cache=self._visual_cache,
            progress=self._score_ticks(episode, instruction, ticks) if is_scored else None,
            base_actions=self._base_action_cache.get(episode) if self._base_action_cache else None,
            object_positions=feature_cache.localizer.get_object_positions(episode, instruction),
            scene_changes=self._segmenter.compute_scene_changes(feature_cache.get(episode))
            if self._segmenter
            else None,
        )

    def _score_ticks(self, episode: Episode, instruction: Instruction, ticks: list[Tick]) -> np.ndarray | None:
        """Return the progress at `ticks`. The reward scores the observed ticks, and others are interpolated."""
        if self._reward_model is None:
            return None
        request = ScoreEpisode(self._reward_model, episode.header.episode, instruction)
        progress = self._sources.reward_client.call(request, EpisodeScores, SCORING_TIMEOUT_S).progress
        if len(ticks) == len(progress) and all(tick.observed for tick in ticks):
            return progress
        return np.interp([tick.step for tick in ticks], [tick.step for tick in episode.observed_ticks], progress)
