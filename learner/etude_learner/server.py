"""The learner as a service."""

import logging
from functools import cached_property

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.nn.modules import select_device
from etude_core.transport.messages import (
    EvaluatePolicy,
    Hello,
    OpenRun,
    PolicyReport,
    PolicyUpdate,
    Pretrain,
    Ready,
    TrainingProgress,
    TrainOnEpisode,
)
from etude_core.transport.reconnecting_client import ReconnectingClient
from etude_core.transport.service import Handlers, LaunchConfig, serve_requests
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.online_trainer import OnlineTrainer
from etude_learner.trainers.policy_evaluation import evaluate_policy

logger = logging.getLogger(__name__)


class LearnerServer:
    """Pretrains policies, and keeps one online trainer for each run that a robot has open."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._launch = launch
        self._device = select_device(launch.device)
        self._server = launch.create_server("learner")
        self._run_by_robot: dict[str, str] = {}
        self._trainer_by_run: dict[str, OnlineTrainer] = {}

    @cached_property
    def _sources(self) -> EpisodeSources:
        workspace = self._launch.workspace
        feature_cache = FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, self._device))
        return EpisodeSources(workspace, feature_cache, ReconnectingClient(self._launch.get_ipc_address("reward")))

    def pretrain_policy(self, request: Pretrain) -> None:
        """Train the requested model, and report the progress to the requester."""
        for step_count in OfflineTrainer(request, self._sources, self._device).run():
            self._server.send_event(self._server.current_peer, TrainingProgress(step_count))
        logger.info("Pretrained %s", request.model)

    def evaluate_policy(self, request: EvaluatePolicy) -> PolicyReport:
        """Report on a pretrained model."""
        return evaluate_policy(OfflineTrainer(request.pretraining, self._sources, self._device))

    def open_run(self, request: OpenRun) -> PolicyUpdate:
        """Start or resume a run. Its previous trainer is dropped first, so that it cannot continue if this fails."""
        self._run_by_robot[request.robot] = request.run
        other_runs = {*self._run_by_robot.values()} - {request.run}
        self._trainer_by_run = {run: trainer for run, trainer in self._trainer_by_run.items() if run in other_runs}
        trainer = self._trainer_by_run[request.run] = OnlineTrainer.resume(request, self._sources, self._device)
        logger.info("Opened run %s with %d episodes", request.run, trainer.replay.episode_count)
        return trainer.publish_policy()

    def train_on_episode(self, request: TrainOnEpisode) -> PolicyUpdate:
        """Run the updates of one episode in its robot's open run."""
        if (trainer := self._trainer_by_run.get(self._run_by_robot.get(request.robot, ""))) is None:
            raise EtudeError("The learner has no open run.")
        trainer.train_on_episode(request.episode)
        return trainer.publish_policy()

    def run(self) -> None:
        """Answer requests until the process is stopped."""
        handlers: Handlers = {
            Hello: lambda _: Ready(self._device),
            Pretrain: self.pretrain_policy,
            EvaluatePolicy: self.evaluate_policy,
            OpenRun: self.open_run,
            TrainOnEpisode: self.train_on_episode,
        }
        serve_requests(self._server, handlers)
