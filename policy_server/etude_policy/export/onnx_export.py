"""A policy for one instruction as a single ONNX graph, from images to actions."""

import json
import warnings

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import PositionActionSpace
from etude_core.vision.thumbnails import THUMBNAIL_DIM
from etude_policy.export.layout_graph import LayoutGraph, make_constant
from etude_policy.models.keypoint_encoder import KeypointEncoder
from etude_policy.models.layout_encoder import LayoutEncoder
from etude_policy.models.policy import Policy

ONNX_OPSET_VERSION = 20  # that of the image encoder's graph


class _KeypointGraph(nn.Module):
    """The keypoint encoder for one task."""

    def __init__(self, encoder: KeypointEncoder, task_digest: str, text_embedding: np.ndarray) -> None:
        super().__init__()
        self.encoder = encoder
        self._task_index = encoder.get_task_index(task_digest, text_embedding)
        self._text_features = encoder.text_pca(text_embedding)[None]

    def forward(self, state: Tensor, pose: Tensor, *images: Tensor) -> Tensor:
        """Return the observation [1, observation_dim]. `images` are the first frames, and then the present ones."""
        encoder = self.encoder
        keypoints = encoder.detector(torch.stack(images).unflatten(0, (2, -1)), self._task_index)
        visual = encoder.encode_keypoints(self._task_index, keypoints[0], keypoints[1:])
        return torch.cat([encoder.encode_proprio(state[None], pose[None]), self._text_features, visual], 1)


class _PolicyGraph(nn.Module):
    def __init__(self, policy: Policy, encoder_graph: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        self.encoder_graph = encoder_graph

    def forward(self, state: Tensor, pose: Tensor, *visual_inputs: Tensor) -> Tensor:
        """Return the actions [chunk_ticks, action_dim]."""
        velocities = self.policy.compute_velocities(self.encoder_graph(state, pose, *visual_inputs))[0]
        space = self.policy.spec.robot.action_space
        if not isinstance(space, PositionActionSpace):
            return velocities
        targets = pose + velocities.cumsum(0) * make_constant(space.max_step)
        return targets.clamp(make_constant(space.low).minimum(pose), make_constant(space.high).maximum(pose))


def _trace_policy(policy: Policy, encoder_graph: nn.Module, visual_inputs: dict[str, Tensor]) -> onnx.ModelProto:
    robot = policy.spec.robot
    inputs = {
        "state": torch.zeros(len(robot.state_names)),
        "pose": torch.zeros(policy.actor.action_dim),
    } | visual_inputs
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _PolicyGraph(policy, encoder_graph).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["actions"],
            opset_version=ONNX_OPSET_VERSION,
            verbose=False,
        )
    assert program
    return program.model_proto


def _prepend_image_encoders(model: onnx.ModelProto, encoders: Encoders, image_names: list[str]) -> None:
    """Compute the last inputs of `model`, `NAME/features`, from the images `NAME`."""
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "batch_axis"))
    nodes = []
    for name in image_names:
        encoder = onnx.compose.add_prefix_graph(onnx.load(encoders.directory / "images.onnx").graph, f"{name}/")
        nodes.append(onnx.helper.make_node("Unsqueeze", [name, "batch_axis"], [encoder.input[0].name]))
        nodes += [*encoder.node, onnx.helper.make_node("Identity", [encoder.output[0].name], [f"{name}/features"])]
        graph.initializer.extend(encoder.initializer)
    nodes += graph.node
    del graph.input[-len(image_names) :], graph.node[:]
    graph.node.extend(nodes)


def export_to_onnx(policy: Policy, encoders: Encoders, instruction: Instruction) -> bytes:
    """Return the ONNX file of `policy`, which is moved to the CPU, for `instruction`."""
    spec = policy.cpu().spec
    if spec.base:
        raise EtudeError(
            "This policy corrects a base from elsewhere, so it cannot stand alone; use `etude serve policy`."
        )
    if instruction.images:
        raise EtudeError("The search for pictures is no part of the ONNX graph; use `etude serve policy`.")
    encoder = policy.observation_encoder
    detector = spec.observation_encoder.keypoint_detector
    size_px = detector.image_size_px if detector else spec.encoder.size
    blank_image = np.zeros((size_px, size_px, 3), np.uint8)
    images = {
        f"{time}.{one.name}": torch.tensor(blank_image) for time in ("first", "image") for one in spec.robot.cameras
    }
    text_embedding = encoders.encode_text(instruction.encoder_text)
    if isinstance(encoder, KeypointEncoder):
        model = _trace_policy(policy, _KeypointGraph(encoder, instruction.task_digest, text_embedding), images)
    else:
        assert isinstance(encoder, LayoutEncoder)
        if not encoder.has_reference_frame(instruction.task_digest):
            raise EtudeError("This policy has never seen that task's scene; record or practise it first.")
        feature_dim = len(encoders.encode_image(blank_image)) - THUMBNAIL_DIM
        features = {f"{name}/features": torch.zeros(feature_dim) for name in images}
        graph = LayoutGraph(encoder, size_px, instruction.task_digest, text_embedding)
        model = _trace_policy(policy, graph, images | features)
        _prepend_image_encoders(model, encoders, list(images))
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with local paths
    metadata = {
        "format": "1",
        "instruction": instruction.text,
        "robot": json.dumps(msgspec.to_builtins(spec.robot)),
        "image_size_px": str(size_px),
        "crops": json.dumps(detector.crops if detector else {}),
    }
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()
