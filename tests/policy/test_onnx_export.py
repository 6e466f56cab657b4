"""The exported ONNX graph against the policy server."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from etude_core.transport.frame_compression import resize_to_square
from etude_core.transport.messages import ExportPolicy, UsePolicy
from tests.support.toy_policies import HOME_POSE, render_frame, request_actions, save_sensitive_policy
from tests.support.toy_workspace import INSTRUCTION

pytestmark = pytest.mark.e2e


def test_export_gives_the_actions_of_the_server(workspace, sources, server, encoder_name):
    runner = server.runner
    runner.use_policy(UsePolicy(save_sensitive_policy(sources, encoder_name)))
    path = workspace.root / server.export_policy(ExportPolicy(INSTRUCTION)).path
    assert bytes(Path(__file__).parents[2]) not in path.read_bytes()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    size_px = int(session.get_modelmeta().custom_metadata_map["image_size_px"])
    for left, state in ((8, HOME_POSE), (33, np.array([-20.0, 30.0]))):
        first_frame = render_frame(left)
        frame = render_frame(left + 6)
        first_actions = request_actions(runner, workspace, f"episode-{left}", first_frame, state)
        expected = request_actions(runner, workspace, f"episode-{left}", frame, state)
        inputs = {
            "first.eye": resize_to_square(first_frame, size_px),
            "image.eye": resize_to_square(frame, size_px),
            "state": state.astype(np.float32),
            "pose": state.astype(np.float32),
        }
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=0.02)
        assert not np.allclose(first_actions, expected, atol=0.02)
