"""openpi's own websocket client and server, in two processes."""

import os
from typing import Any

import numpy as np
from openpi.serving.websocket_policy_server import WebsocketPolicyServer
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from benchmarks.speed import workload


class _ConstantPolicy:
    actions = np.zeros((workload.CHUNK_TICKS, workload.ACTION_DIM), np.float32)

    def infer(self, observation: dict[str, Any]) -> dict[str, np.ndarray]:
        return {"actions": self.actions}


def serve(port: str) -> None:
    """Run openpi's server with a policy that does no work."""
    print("ready", flush=True)
    WebsocketPolicyServer(_ConstantPolicy(), "127.0.0.1", int(port)).serve_forever()


def measure_round_trip() -> float:
    """Return the median ms for two frames to the server and a chunk back."""
    os.environ["no_proxy"] = "127.0.0.1"  # websockets would use a proxy that the environment names
    observation: dict[str, Any] = {f"observation/{camera}": image for camera, image in workload.make_frames().items()}
    observation |= {"observation/state": np.zeros(workload.ACTION_DIM, np.float32), "prompt": workload.TASK}
    with workload.start_server("openpi_round_trip", port := workload.find_free_port()):
        client = WebsocketClientPolicy("127.0.0.1", port)
        return workload.measure_median_ms(lambda: client.infer(observation), workload.ROUND_TRIP_COUNT)


if __name__ == "__main__":
    workload.run_named_function(serve, measure_round_trip)
