"""A checkpoint run by LeRobot's own inference engine. `benchmarks.policies` runs this file with LeRobot's Python."""

import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from lerobot.configs import PreTrainedConfig
from lerobot.inference.sync import SyncInferenceEngine
from lerobot.policies.factory import get_policy_class, make_pre_post_processors


class Policy:
    """A checkpoint behind the interface that openpi's server expects."""

    def __init__(self, path: str) -> None:
        self._config = config = PreTrainedConfig.from_pretrained(path)
        policy = get_policy_class(config.type).from_pretrained(path)
        self._engine = SyncInferenceEngine(policy, *make_pre_post_processors(config, path), {}, [], "", "cpu", "")

    def infer(self, observation: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return the chunk [ticks, axes] for one observation, under the key `actions`."""
        ((key, camera),) = self._config.image_features.items()
        image = cv2.resize(observation["observation/corner"], camera.shape[:0:-1], interpolation=cv2.INTER_AREA)
        frame = {key: image, "observation.state": np.array(observation["observation/state"], np.float32)}
        self._engine.reset()
        return {
            "actions": np.array([self._engine.get_action(frame).numpy() for _ in range(self._config.n_action_steps)])
        }


def compute_chunks(checkpoint: str, path: str) -> None:
    """Replace the observations in the .npz file at `path` with the chunk for each."""
    policy = Policy(checkpoint)
    saved = np.load(path)
    observations = [
        {"observation/corner": image, "observation/state": state}
        for image, state in zip(saved["images"], saved["states"], strict=True)
    ]
    np.savez(path, actions=[policy.infer(inputs)["actions"] for inputs in observations])


def serve_policy(checkpoint: str, openpi_directory: str, port: str) -> None:
    """Serve the checkpoint with the websocket server from a checkout of openpi."""
    sys.path += [str(Path(openpi_directory, "src")), str(Path(openpi_directory, "packages/openpi-client/src"))]
    from openpi.serving.websocket_policy_server import WebsocketPolicyServer

    server = WebsocketPolicyServer(Policy(checkpoint), "127.0.0.1", int(port))
    print("ready", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    (compute_chunks if sys.argv[1] == "act" else serve_policy)(*sys.argv[2:])
