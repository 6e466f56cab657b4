"""The policy server: it answers the robot's observations with action chunks, and passes their features on."""

import copy
import os
from functools import lru_cache

import numpy as np

from etude_core.errors import EtudeError
from etude_core.nn.modules import select_device
from etude_core.storage.atomic_io import write_atomically
from etude_core.transport.messages import (
    AnnotateCrops,
    CropAnnotation,
    EncodeEpisodes,
    EndOfEpisode,
    ExportPolicy,
    ExportResult,
    Hello,
    LoadEncoders,
    Observation,
    Ready,
    TrainingProgress,
    UsePolicy,
    UseRanking,
    UseReset,
    WarmUpInstruction,
)
from etude_core.transport.service import Handlers, LaunchConfig, serve_requests
from etude_core.transport.sockets import Client
from etude_policy.annotation.object_crops import CropAnnotator
from etude_policy.feature_precompute import precompute_features
from etude_policy.inference.policy_runner import ANY_ROBOT, PolicyRunner

MAX_ENCODER_THREADS = 4
RESERVED_CORE_COUNT = 2  # for the robot and the learner

_BLANK_IMAGE = np.zeros((1, 1, 3), np.uint8)
_load_crop_annotator = lru_cache(maxsize=1)(CropAnnotator)


def get_encoder_thread_count() -> int:
    """Return the number of threads that the image encoder runs on."""
    return max(1, min(MAX_ENCODER_THREADS, (os.cpu_count() or 1) - RESERVED_CORE_COUNT))


class PolicyServer:
    """Serves a `PolicyRunner`, and the batch jobs that need its encoders."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._workspace = launch.workspace
        self._device = select_device(launch.device)
        self._server = launch.create_server("policy")
        reward_client = Client(launch.get_ipc_address("reward"))
        self.runner = PolicyRunner(
            self._workspace, self._device, get_encoder_thread_count(), reward_client.send_message
        )

    def load_encoders(self, _: LoadEncoders) -> Ready:
        """Build and warm up the frozen encoders, and report where they run."""
        encoders = self.runner.encoders
        encoders.encode_image(_BLANK_IMAGE)
        encoders.encode_text("ready")
        return Ready(f"{self._device}, encoders in {encoders.spec.precision} on {encoders.device}")

    def warm_up_instruction(self, request: WarmUpInstruction) -> None:
        """Load the models that locate the instruction's images, which would otherwise delay the first chunk."""
        self.runner.feature_cache.localizer.locate_objects(request.instruction, [_BLANK_IMAGE])

    def annotate_crops(self, request: AnnotateCrops) -> CropAnnotation:
        """Replace the object phrases of an episode's instruction with crops of its frames."""
        annotator = _load_crop_annotator(request.detector, self._device)
        return annotator.annotate_episode(self._workspace.episodes.load(request.episode))

    def precompute_features(self, request: EncodeEpisodes) -> None:
        """Fill the feature cache, and report the progress to the requester."""
        for episode_count in precompute_features(self._workspace, request.episodes, self._device, request.ray):
            self._server.send_event(self._server.current_peer, TrainingProgress(episode_count))

    def export_policy(self, request: ExportPolicy) -> ExportResult:
        """Write the policy in use to the cache, as ONNX."""
        from etude_policy.export.onnx_export import export_to_onnx  # its libraries are slow to import

        if (policy := self.runner.policies.get(ANY_ROBOT)) is None:
            raise EtudeError("The policy server has no policy yet.")
        path = self._workspace.cache_directory / "policy.onnx"
        write_atomically(path, export_to_onnx(copy.deepcopy(policy), self.runner.encoders, request.instruction))
        return ExportResult(str(path.relative_to(self._workspace.root)))

    def run(self) -> None:
        """Answer requests until the process is stopped."""
        handlers: Handlers = {
            Hello: lambda _: Ready(self._device),
            LoadEncoders: self.load_encoders,
            WarmUpInstruction: self.warm_up_instruction,
            AnnotateCrops: self.annotate_crops,
            EncodeEpisodes: self.precompute_features,
            ExportPolicy: self.export_policy,
            UsePolicy: self.runner.use_policy,
            UseRanking: self.runner.use_ranking,
            UseReset: self.runner.use_reset,
            Observation: self.runner.handle_observation,
            EndOfEpisode: self.runner.end_episode,
        }
        serve_requests(self._server, handlers, self.runner.encode_pending_batch)
