"""openpi's own client. `benchmarks.policies` runs this file with a Python that has openpi-client."""

import sys

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

policy, saved = WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]), api_key=sys.argv[2]), np.load(sys.argv[3])
replies = [
    policy.infer({"observation/corner": image, "observation/state": state})
    for image, state in zip(saved["images"], saved["states"], strict=True)
]
np.savez(sys.argv[3], actions=[reply["actions"] for reply in replies])
