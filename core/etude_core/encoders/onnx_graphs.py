"""ONNX graphs of DINOv2 and BERT, built from their published weights.

Building takes a second and needs no torch, whereas tracing takes a minute. It also fuses the three attention
projections, and folds pixel normalization, layer scales and the resized position embeddings into constants.
"""

import json
from typing import Any

import cv2
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from etude_core.schema.encoder_spec import PretrainedModelSpec

_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255


class _GraphBuilder:
    """Collects the nodes of one transformer graph. Values are [batch * tokens, width]."""

    def __init__(self, model: PretrainedModelSpec, half_precision: bool = False) -> None:
        self._float_dtype = np.float16 if half_precision else np.float32
        self.config = json.loads(model.fetch_file("config.json").read_bytes())
        self.weights = load_file(model.fetch_file("model.safetensors"))
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def add_node(self, op_type: str, *inputs: str | np.ndarray | list[int], **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, names, [output], name=output, **attributes))
        return output

    def _add_constant(self, value: np.ndarray | list[int]) -> str:
        name = f"constant_{len(self._constants)}"
        array = np.asarray(value)
        self._constants.append(
            numpy_helper.from_array(array.astype(self._float_dtype) if array.dtype.kind == "f" else array, name)
        )
        return name

    def add_linear(self, x: str, *layers: str, scale: np.ndarray | float = 1.0) -> str:
        weight = np.concatenate([self.weights[f"{layer}.weight"] for layer in layers]).T
        bias = np.concatenate([self.weights[f"{layer}.bias"] for layer in layers])
        return self.add_node("Add", self.add_node("MatMul", x, weight * scale), bias * scale)

    def add_layer_norm(self, x: str, layer: str) -> str:
        gain = self.weights[f"{layer}.weight"]
        bias = self.weights[f"{layer}.bias"]
        return self.add_node("LayerNormalization", x, gain, bias, epsilon=self.config["layer_norm_eps"])

    def add_attention(self, x: str, layer: str, batch_and_token_shape: list[int]) -> str:
        head_count = self.config["num_attention_heads"]
        width = self.config["hidden_size"]
        fused = self.add_linear(x, f"{layer}.query", f"{layer}.key", f"{layer}.value")
        stacked = self.add_node(
            "Transpose",
            self.add_node("Reshape", fused, [*batch_and_token_shape, 3, head_count, width // head_count]),
            perm=[2, 0, 3, 1, 4],
        )
        query, key, value = (self.add_node("Gather", stacked, np.array(index)) for index in range(3))
        scores = self.add_node("MatMul", query, self.add_node("Transpose", key, perm=[0, 1, 3, 2]))
        attention = self.add_node(
            "Softmax", self.add_node("Mul", scores, np.array((width // head_count) ** -0.5, np.float32))
        )
        return self.add_node(
            "Reshape",
            self.add_node("Transpose", self.add_node("MatMul", attention, value), perm=[0, 2, 1, 3]),
            [-1, width],
        )

    def build_model(self, graph_input: onnx.ValueInfoProto, result: str) -> onnx.ModelProto:
        """Return the model, whose output is `result` flattened and cast to float32."""
        flat = self.add_node("Cast", self.add_node("Reshape", result, [-1]), to=TensorProto.FLOAT)
        output = helper.make_tensor_value_info(flat, TensorProto.FLOAT, ["features"])
        graph = helper.make_graph(self._nodes, "encoder", [graph_input], [output], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def build_image_graph(
    model: PretrainedModelSpec, image_size_px: int, grid_size: int, layer_count: int, half_precision: bool
) -> onnx.ModelProto:
    """Build DINOv2's first `layer_count` layers. The input is RGB uint8 [images, image_size_px, image_size_px, 3].

    The output is [images, 1 + grid_size**2, width], flattened: each image's class token, then the mean patch token of
    each grid cell.
    """
    builder = _GraphBuilder(model, half_precision)
    weights = builder.weights
    patch_size = builder.config["patch_size"]
    width = builder.config["hidden_size"]
    side = image_size_px // patch_size

    class_position, positions = np.split(weights["embeddings.position_embeddings"][0], [1])
    planes = positions.T.reshape(width, round(len(positions) ** 0.5), -1)
    positions = np.stack(
        [cv2.resize(plane, (side, side), interpolation=cv2.INTER_CUBIC).ravel() for plane in planes], 1
    )
    kernel = weights["embeddings.patch_embeddings.projection.weight"] / _PIXEL_STD[:, None, None]
    bias = weights["embeddings.patch_embeddings.projection.bias"] - kernel.sum((2, 3)) @ _PIXEL_MEAN

    pixels = builder.add_node("Cast", "input", to=TensorProto.FLOAT16 if half_precision else TensorProto.FLOAT)
    patches = builder.add_node(
        "Conv", builder.add_node("Transpose", pixels, perm=[0, 3, 1, 2]), kernel, bias, strides=[patch_size, patch_size]
    )
    patches = builder.add_node("Transpose", builder.add_node("Reshape", patches, [0, width, -1]), perm=[0, 2, 1])
    token_offsets = np.vstack([weights["embeddings.cls_token"][0] + class_position, positions])
    x = builder.add_node(
        "Reshape",
        builder.add_node("Add", builder.add_node("Pad", patches, [0, 1, 0, 0, 0, 0]), token_offsets),
        [-1, width],
    )
    for index in range(min(layer_count, builder.config["num_hidden_layers"])):
        layer = f"encoder.layer.{index}"
        scales = weights[f"{layer}.layer_scale1.lambda1"], weights[f"{layer}.layer_scale2.lambda1"]
        attended = builder.add_attention(
            builder.add_layer_norm(x, f"{layer}.norm1"), f"{layer}.attention.attention", [-1, 1 + side**2]
        )
        x = builder.add_node("Add", x, builder.add_linear(attended, f"{layer}.attention.output.dense", scale=scales[0]))
        hidden = builder.add_node(
            "Gelu", builder.add_linear(builder.add_layer_norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1")
        )
        x = builder.add_node("Add", x, builder.add_linear(hidden, f"{layer}.mlp.fc2", scale=scales[1]))
    x = builder.add_node("Reshape", builder.add_layer_norm(x, "layernorm"), [-1, 1 + side**2, width])

    cells = builder.add_node(
        "Reshape",
        builder.add_node("Slice", x, [1], [1 + side**2], [1]),
        [-1, side // grid_size, grid_size, side // grid_size, width],
    )
    pooled = builder.add_node("Reshape", builder.add_node("ReduceMean", cells, [1, 3]), [-1, grid_size**2, width])
    features = builder.add_node("Concat", builder.add_node("Slice", x, [0], [1], [1]), pooled, axis=1)
    return builder.build_model(
        helper.make_tensor_value_info("input", TensorProto.UINT8, ["images", image_size_px, image_size_px, 3]), features
    )


def build_text_graph(model: PretrainedModelSpec) -> onnx.ModelProto:
    """Build BERT, from token IDs int64 [tokens] to the mean [width] of their last hidden states."""
    builder = _GraphBuilder(model)
    weights = builder.weights
    positions = weights["embeddings.position_embeddings.weight"] + weights["embeddings.token_type_embeddings.weight"][0]
    token_embeddings = builder.add_node("Gather", weights["embeddings.word_embeddings.weight"], "input")
    x = builder.add_node(
        "Add", token_embeddings, builder.add_node("Slice", positions, [0], builder.add_node("Shape", "input"))
    )
    x = builder.add_layer_norm(x, "embeddings.LayerNorm")
    for index in range(builder.config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        attended = builder.add_linear(
            builder.add_attention(x, f"{layer}.attention.self", [1, -1]), f"{layer}.attention.output.dense"
        )
        x = builder.add_layer_norm(builder.add_node("Add", x, attended), f"{layer}.attention.output.LayerNorm")
        hidden = builder.add_node("Gelu", builder.add_linear(x, f"{layer}.intermediate.dense"))
        x = builder.add_layer_norm(
            builder.add_node("Add", x, builder.add_linear(hidden, f"{layer}.output.dense")), f"{layer}.output.LayerNorm"
        )
    graph_input = helper.make_tensor_value_info("input", TensorProto.INT64, ["tokens"])
    return builder.build_model(graph_input, builder.add_node("ReduceMean", x, [0]))
