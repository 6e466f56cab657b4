"""The reward server: it trains the reward, labels stored episodes and scores live ones."""

import json
import logging
from dataclasses import dataclass, field

import numpy as np

from etude_core.errors import DamagedFileError
from etude_core.nn.modules import select_device
from etude_core.storage.atomic_io import write_atomically
from etude_core.transport.messages import (
    DetectorValidation,
    EpisodeScores,
    FitDetector,
    FrameFeatures,
    Hello,
    ProgressEvent,
    Ready,
    ScoreEpisode,
    TrainingProgress,
    TrainReward,
    UseReward,
)
from etude_core.transport.service import Handlers, LaunchConfig, serve_requests
from etude_core.vision.thumbnails import compute_pooled_features, extract_thumbnails
from etude_reward.models.combined_reward import CombinedReward, RewardInputs
from etude_reward.models.success_detector import LabeledEpisode, SuccessDetector
from etude_reward.scorer import RewardScorer
from etude_reward.training.pipeline import RewardTrainingPipeline

logger = logging.getLogger(__name__)


@dataclass
class _LiveEpisode:
    first_frame: FrameFeatures
    pooled_features: list[np.ndarray] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    max_detector_score: float = -np.inf  # over the frames so far


class RewardServer:
    """Handles the reward service's requests."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._workspace = launch.workspace
        self._device = select_device(launch.device)
        self._server = launch.create_server("reward")
        self._scorer = RewardScorer(self._workspace, self._device)
        self._subscribers: dict[str, tuple[CombinedReward, bytes]] = {}  # by robot: its model and its console's peer ID
        self._live_episodes: dict[str, _LiveEpisode] = {}  # by robot
        self._detectors: dict[str, SuccessDetector] = {}  # by robot

    def train_reward(self, request: TrainReward) -> None:
        """Train the requested models, sending `TrainingProgress` events to the requester."""
        pipeline = RewardTrainingPipeline(request, self._workspace, self._scorer.feature_cache, self._device)
        for step_count in pipeline.run():
            self._server.send_event(self._server.current_peer, TrainingProgress(step_count))
        self._scorer.unload_model(request.model)

    def use_reward(self, request: UseReward) -> None:
        """Select the model for `request.robot`, and subscribe the requester to its `ProgressEvent`s."""
        self._subscribers[request.robot] = self._scorer.get_model(request.model), self._server.current_peer

    def fit_detector(self, request: FitDetector) -> DetectorValidation:
        """Fit a success detector to the labeled episodes, and use it for live frames if it is validated."""
        self._detectors.pop(
            request.robot, None
        )  # if the fit fails, a detector trained on outdated labels must not stay in use
        labeled_episodes = []
        for name in request.episodes:
            try:
                episode = self._workspace.episodes.load(name)
                labeled_episodes.append(LabeledEpisode.from_episode(episode, self._scorer.feature_cache.get(episode)))
            except DamagedFileError as error:
                logger.warning("The success detector skips episode %s: %s", name, error)
        detector = SuccessDetector(labeled_episodes)
        logger.info("Fitted a success detector: %s", detector.validation)
        if detector.validation.is_validated:
            self._detectors[request.robot] = detector
        return detector.validation

    def score_live_frame(self, frame: FrameFeatures) -> None:
        """Score `frame` from its episode's frames so far, and send a `ProgressEvent` to the robot's subscriber."""
        name = frame.robot if frame.robot in self._subscribers else ""
        if name not in self._subscribers:
            return
        model, console_peer = self._subscribers[name]
        detector = self._detectors.get(name)
        live_episode = self._live_episodes.get(frame.robot)
        if live_episode is None or live_episode.first_frame.episode != frame.episode:
            if frame.step:
                return  # the episode's first frame was lost in a restart
            live_episode = self._live_episodes[frame.robot] = _LiveEpisode(frame)
        text_embedding = self._scorer.feature_cache.encoders.encode_text(frame.instruction.encoder_text)
        first_frame = live_episode.first_frame
        first_and_latest = RewardInputs(
            np.stack([first_frame.features, frame.features]),
            np.array([first_frame.state, frame.state]),
            text_embedding,
            first_frame.object_positions,
        )
        live_episode.pooled_features.append(compute_pooled_features(frame.features, first_frame.object_positions))
        if (latest_values := model.compute_values(first_and_latest)) is not None:
            live_episode.values.append(latest_values[-1])
        values = np.array(live_episode.values) if live_episode.values else None
        (progress,) = model.blend_progress(
            model.progress_model.predict_progress(
                text_embedding,
                np.stack(live_episode.pooled_features),
                start_index=len(live_episode.pooled_features) - 1,
            ),
            values,
        )
        prediction = None
        if detector:
            live_episode.max_detector_score = max(
                live_episode.max_detector_score,
                detector.compute_max_score(extract_thumbnails(first_and_latest.features)),
            )
            prediction = detector.predict_outcome(live_episode.max_detector_score)
        event = ProgressEvent(
            robot=frame.robot,
            episode=frame.episode,
            progress=float(progress),
            step=frame.step,
            prediction=prediction,
            warning=model.get_warning(values),
        )
        self._server.send_event(console_peer, event)

    def score_episode(self, request: ScoreEpisode) -> EpisodeScores:
        """Score a stored episode with a model or a plugin, and cache the scores."""
        episode = self._workspace.episodes.load(request.episode)
        progress = self._scorer.score_episode(request.model, episode, request.instruction)
        write_atomically(self._workspace.get_progress_path(request.episode), json.dumps(progress.tolist()).encode())
        return EpisodeScores(progress)

    def run(self) -> None:
        """Serve requests until the process is stopped."""
        handlers: Handlers = {
            Hello: lambda _: Ready(self._device),
            TrainReward: self.train_reward,
            UseReward: self.use_reward,
            FrameFeatures: self.score_live_frame,
            FitDetector: self.fit_detector,
            ScoreEpisode: self.score_episode,
        }
        serve_requests(self._server, handlers)
