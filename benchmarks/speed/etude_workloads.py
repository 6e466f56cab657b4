"""Etude's side of each row, with the real encoders and nearly untrained networks. Times are medians in ms."""

import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed import workload
from benchmarks.speed.synthetic_run import DEFAULT_CONFIG, INSTRUCTION, ROBOT, make_training_config, open_synthetic_run
from benchmarks.speed.workload import ACTION_DIM, CAMERAS, CHUNK_TICKS, measure_median_ms
from etude.services.launcher import SERVER_MODULES, launch_services
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.nn.modules import PcaProjection
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    Acknowledgment,
    ActionChunk,
    FrameFeatures,
    Observation,
    ProgressEvent,
    UsePolicy,
    UseReward,
)
from etude_core.transport.service import Device, LaunchConfig, serve_requests
from etude_core.transport.sockets import Client, Server, expect_reply
from etude_core.vision.thumbnails import compute_pooled_features
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.online_trainer import OnlineTrainer
from etude_policy.models.observation_encoder import PerceptionInputs
from etude_policy.server import get_encoder_thread_count
from etude_reward.models.progress_model import ProgressModel, RewardSpec
from etude_reward.server import RewardServer

REQUEST_TIMEOUT_S = 120.0  # includes the server's start
REWARD_WINDOW_STEPS = 21  # that are timed, centered on `workload.SCORED_STEP`
ZERO_POSE = (0.0,) * ACTION_DIM


def _make_chunk_requester(client: Client) -> Callable[[], ActionChunk]:
    """Return a function that sends the next observation of an episode and waits for its chunk."""
    images = workload.make_frames()
    steps = itertools.count(0, CHUNK_TICKS)

    def request_chunk() -> ActionChunk:
        step = next(steps)
        observation = Observation(
            robot="arm",
            episode="episode",
            spec=ROBOT,
            instruction=INSTRUCTION,
            purpose="practice",
            seed=0,
            step=step,
            images=images,
            state=ZERO_POSE,
            pose=ZERO_POSE,
            generation=0,
            first_step=step + ROBOT.lead_ticks,
        )
        return client.call(observation, ActionChunk, REQUEST_TIMEOUT_S)

    return request_chunk


def serve(address: str) -> None:
    """Run a policy server that answers every observation with the same chunk."""
    actions = np.zeros((CHUNK_TICKS, ACTION_DIM), np.float32)
    print("ready", flush=True)
    serve_requests(
        Server(address), {Observation: lambda request: ActionChunk(request.generation, request.first_step, actions, 0)}
    )


def _randomize_projections(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PcaProjection):
            module.axes.normal_(std=1 / len(module.axes))


def _count_bytes(value: object) -> int:
    """Return the size of `value` and all that it references. A view counts as the whole array that it keeps alive."""
    if isinstance(value, torch.Tensor):
        return sys.getsizeof(value) + value.untyped_storage().nbytes()
    if isinstance(value, np.ndarray):
        return sys.getsizeof(value) + (0 if value.base is None else _count_bytes(value.base))
    members = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sys.getsizeof(value) + sum(map(_count_bytes, members))


class EtudeWorkloads:
    """The measurements. `root` is a workspace that caches the encoders, and a `hidden_dim` of None is the default."""

    def __init__(self, root: Path, device: Device, hidden_dim: int | None) -> None:
        self._workspace = Workspace(root)
        self._device = device
        self._hidden_dim = hidden_dim

    @cached_property
    def _encoders(self) -> Encoders:
        spec = self._workspace.pin_encoder_spec(EncoderSpec("fp16" if self._device == "cuda" else "int8"))
        return Encoders(spec, self._workspace.cache_directory, self._device)

    @cached_property
    def _text_embedding(self) -> np.ndarray:
        return self._encoders.encode_text(INSTRUCTION.text)

    @cached_property
    def _features(self) -> np.ndarray:
        return np.stack([*map(self._encoders.encode_image, workload.make_frames().values())])

    def _open_run(self, hidden_dim: int | None) -> OnlineTrainer:
        with tempfile.TemporaryDirectory() as directory:
            unused_reward_client = Client("inproc://reward")  # the run has no reward model
            sources = EpisodeSources(Workspace(Path(directory)), FeatureCache(self._encoders), unused_reward_client)
            return open_synthetic_run(sources, self._features, make_training_config(hidden_dim), self._device)

    @cached_property
    def _trainer(self) -> OnlineTrainer:
        return self._open_run(self._hidden_dim)

    def _measure_update_ms(self, trainer: OnlineTrainer) -> float:
        def run_update() -> None:
            trainer.run_update(0)
            if self._device == "cuda":
                torch.cuda.synchronize()

        return measure_median_ms(run_update, workload.UPDATE_COUNT)

    def describe_architecture(self) -> str:
        """Return the sizes that a baseline must match, as JSON."""
        encoder = self._encoders.spec
        policy = self._trainer.policy
        return json.dumps(
            {
                "size": encoder.size,
                "layers": encoder.layers,
                "grid": encoder.grid,
                "width": policy.spec.hidden_dim,
                "inputs": policy.observation_encoder.layout.size,
                "components": policy.spec.observation_encoder.change_components,
                "threads": get_encoder_thread_count(),
                "encoder": encoder.image.name,
                "revision": encoder.image.revision,
            }
        )

    def measure_round_trip(self, use_tcp: bool) -> float:
        """Time two frames to a server that does no work, and a chunk back."""
        with tempfile.TemporaryDirectory() as socket_directory:
            address = f"tcp://127.0.0.1:{workload.find_free_port()}" if use_tcp else f"ipc://{socket_directory}/policy"
            with workload.start_server("etude_workloads", address):
                client = Client(address)
                duration_ms = measure_median_ms(_make_chunk_requester(client), workload.ROUND_TRIP_COUNT)
                client.close()
        return duration_ms

    def measure_observation_to_action(self) -> float:
        """Time the same round trip through the real policy server."""
        path = self._workspace.get_model_path("policy")
        self._trainer.policy.save(path)
        with launch_services(self._workspace, self._device, {"policy": SERVER_MODULES["policy"]}) as services:
            client = Client(services.launch_config.get_ipc_address("policy"))
            client.call(UsePolicy(str(path.relative_to(self._workspace.root))), Acknowledgment, REQUEST_TIMEOUT_S)
            duration_ms = measure_median_ms(
                _make_chunk_requester(client), workload.DECISION_COUNT, workload.MAX_PAUSE_S
            )
            client.close()
        return duration_ms

    def measure_sac_update(self) -> float:
        """Time one critic step and one actor step."""
        return self._measure_update_ms(self._trainer)

    def measure_sac_update_pixels(self) -> float:
        """Time an update at HIL-SERL's width, plus the cost of encoding one decision's frames divided by the UTD."""
        trainer = self._open_run(workload.HIL_SERL_HIDDEN_DIM)
        encoder = trainer.policy.observation_encoder
        images = workload.make_frames().values()
        first_inputs = PerceptionInputs(INSTRUCTION.task_digest, self._text_embedding, self._features[None])
        scene = encoder.register_scene(first_inputs)

        def encode_observation() -> None:
            features = np.stack([*map(self._encoders.encode_image, images)])
            encoder.encode_static_features(scene, first_inputs._replace(visual=features[None]))

        encoding_ms = measure_median_ms(encode_observation, workload.DECISION_COUNT)
        return self._measure_update_ms(trainer) + encoding_ms / DEFAULT_CONFIG.sac.utd_ratio

    def measure_reward_step(self) -> float:
        """Time from one camera's frame to the console's `ProgressEvent`."""
        pooled_dim = compute_pooled_features(self._features).shape[1]
        model = ProgressModel(RewardSpec(self._encoders.spec, pooled_dim, len(self._text_embedding)))
        _randomize_projections(model)
        model.save(self._workspace.get_model_path("reward"))
        image = workload.make_frames()[CAMERAS[0]]
        durations_s = []
        with tempfile.TemporaryDirectory() as socket_directory:
            launch = LaunchConfig(str(self._workspace.root), socket_directory, self._device, ("reward",))
            threading.Thread(target=RewardServer(launch).run, daemon=True).start()
            client = Client(launch.get_ipc_address("reward"))
            client.call(UseReward("reward"), Acknowledgment, REQUEST_TIMEOUT_S)
            for step in range(workload.SCORED_STEP + REWARD_WINDOW_STEPS // 2 + 1):
                start_time = time.perf_counter()
                frame = FrameFeatures(
                    robot="arm",
                    episode="episode",
                    instruction=INSTRUCTION,
                    features=self._encoders.encode_image(image)[None],
                    step=step,
                    state=ZERO_POSE,
                )
                client.send_message(frame)
                reply = client.receive(REQUEST_TIMEOUT_S)
                durations_s.append(time.perf_counter() - start_time)
                assert reply
                expect_reply(reply[1], ProgressEvent)
            client.close()
        return 1000 * statistics.median(durations_s[-REWARD_WINDOW_STEPS:])

    def measure_replay_bytes(self) -> float:
        """Return the bytes per transition of a successful episode, which is in the online and the imitation buffer."""
        replay = self._trainer.replay
        batch = replay.sample_batch()
        row_bytes = sum(column.nbytes for column in batch) / len(batch.reward)
        transition_count = sum(len(episode.trajectory.durations) for episode in replay.episodes)
        return 2 * row_bytes + _count_bytes(replay.episodes) / transition_count


if __name__ == "__main__":
    workload.run_named_function(serve)
