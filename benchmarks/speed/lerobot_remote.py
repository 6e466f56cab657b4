"""LeRobot's remote inference in two processes, serving a torch policy of Etude's architecture.

Its `ZenohConfig` switches multicast scouting and gossip off, and opens only the endpoints that it is given.
"""

import itertools
import json
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.inference import (
    ChunkRequest,
    ExecutionMode,
    FeatureSpec,
    ObservationSnapshot,
    PolicyRunner,
    RemoteInferenceConfig,
)
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.rtc.action_queue import QueueSnapshot
from lerobot.processor.factory import make_default_pre_post_processors
from lerobot.remote_inference import PolicyServer, RemoteClient, SessionWorker
from lerobot.transport import ZenohConfig, ZenohTransport
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, pad

from benchmarks.speed import workload
from benchmarks.speed.workload import ACTION_DIM, CHUNK_TICKS, HEIGHT, WIDTH

NAME = "speed"
STATE_KEY = "observation.state"
IMAGE_KEYS = [f"observation.images.{camera}" for camera in workload.CAMERAS]
FEATURES = (
    *(FeatureSpec(name, (HEIGHT, WIDTH, 3), "uint8", "rgb", semantics=NAME) for name in IMAGE_KEYS),
    FeatureSpec(STATE_KEY, (ACTION_DIM,), "float32", semantics=NAME),
)
ACTION = FeatureSpec("action", (ACTION_DIM,), "float32", semantics=NAME)


def _do_nothing(*_: object) -> None:
    """A stub for the abstract methods that only training uses."""


@dataclass
class _Config(PreTrainedConfig):  # type: ignore[misc]
    chunk_size: int = CHUNK_TICKS

    observation_delta_indices = action_delta_indices = reward_delta_indices = None
    get_optimizer_preset = get_scheduler_preset = validate_features = _do_nothing


class _Policy(PreTrainedPolicy):  # type: ignore[misc]
    config_class = _Config
    name = NAME
    get_optim_params = reset = forward = select_action = _do_nothing

    def __init__(self, config: _Config, sizes: dict[str, Any]) -> None:
        from transformers import AutoModel  # slow to import, and the client does not need it

        super().__init__(config)
        self._sizes = sizes
        size = sizes["size"]
        width = sizes["width"]
        self.encoder = AutoModel.from_pretrained(sizes["encoder"], revision=sizes["revision"], use_safetensors=True)
        self.encoder.encoder.layer = self.encoder.encoder.layer[: sizes["layers"]]
        # Resized once, as in Etude's graph, or transformers would do it for every frame.
        embeddings = self.encoder.embeddings
        hidden = self.encoder.config.hidden_size
        self._side = size // self.encoder.config.patch_size
        positions = embeddings.interpolate_pos_encoding(torch.zeros(1, 1 + self._side**2, hidden), size, size)
        embeddings.position_embeddings = nn.Parameter(positions.detach())
        self.project = nn.Linear(len(IMAGE_KEYS) * hidden * (1 + sizes["grid"] ** 2), sizes["components"])
        layers = [nn.Linear(sizes["inputs"], width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width)]
        self.actor = nn.Sequential(*layers, nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 2 * ACTION_DIM))

    def predict_action_chunk(self, batch: dict[str, Tensor]) -> Tensor:
        """Use the cheapest option at each step: a bilinear resize, normalization after it, and one batch of cameras."""
        sizes = self._sizes
        state = batch[STATE_KEY]
        pixels = torch.cat([interpolate(batch[name], sizes["size"], mode="bilinear") for name in IMAGE_KEYS])
        tokens = self.encoder((pixels - 0.45) / 0.225).last_hidden_state
        cells = adaptive_avg_pool2d(tokens[:, 1:].mT.unflatten(2, (self._side, -1)), sizes["grid"])
        inputs = torch.cat([state, self.project(torch.cat([tokens[:, 0], cells.flatten(1)], 1).view(1, -1))], 1)
        velocity = self.actor(pad(inputs, (0, sizes["inputs"] - inputs.shape[1])))[:, :ACTION_DIM].tanh()
        return (
            state[:, None] + 0.01 * torch.arange(1, CHUNK_TICKS + 1, device=state.device)[:, None] * velocity[:, None]
        )


def serve(endpoint: str, device: str, architecture: str) -> None:
    """Serve as `lerobot-policy-server` does, without loading a checkpoint."""
    torch.set_num_threads((sizes := json.loads(architecture))["threads"])
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, HEIGHT, WIDTH)) for name in IMAGE_KEYS}
    config = _Config(
        input_features=inputs | {STATE_KEY: PolicyFeature(FeatureType.STATE, (ACTION_DIM,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTION_DIM,))},
        device=device,
    )
    config.normalization_mapping = {}  # the policy normalizes the resized images, which is cheaper
    contract = {"action_interval": 1 / workload.RATE_HZ, "features": FEATURES, "action_feature": ACTION}
    policy = _Policy(config, sizes).to(device).eval()
    runner = PolicyRunner(policy, *make_default_pre_post_processors(config), **contract)
    worker = SessionWorker(runner, deployment=NAME, artifact_identity=NAME, semantics=NAME)
    print("ready", flush=True)
    PolicyServer(worker, ZenohTransport(ZenohConfig(listen_endpoints=[endpoint]))).serve()


def measure_observation_to_action(device: str, architecture: str) -> float:
    """Return the median ms from sending an observation to receiving its chunk."""
    observation = dict(zip(IMAGE_KEYS, workload.make_frames().values(), strict=True)) | {
        STATE_KEY: np.zeros(ACTION_DIM, np.float32)
    }
    request_ids = map(str, itertools.count())
    queue = QueueSnapshot(0, 0, 0, None, None, ())
    with workload.start_server(
        "lerobot_remote", endpoint := f"tcp/127.0.0.1:{workload.find_free_port()}", device, architecture
    ):
        client = RemoteClient.connect(RemoteInferenceConfig(endpoint=endpoint, deployment=NAME, semantics=NAME))
        client.admit(
            features=FEATURES, action_feature=ACTION, semantics=NAME, action_interval=1 / workload.RATE_HZ, mode="chunk"
        )

        def request_chunk() -> None:
            now = time.monotonic()
            request_id = next(request_ids)
            snapshot = ObservationSnapshot(observation, now, workload.TASK, observation_id=request_id, action_cursor=0)
            client.infer(ChunkRequest(snapshot, queue, request_id, 0, ExecutionMode.CHUNK, 0, now))

        duration_ms = workload.measure_median_ms(request_chunk, workload.DECISION_COUNT, workload.MAX_PAUSE_S)
        client.close()
    return duration_ms


if __name__ == "__main__":
    workload.run_named_function(serve, measure_observation_to_action)
