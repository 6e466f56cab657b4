"""Encodes frames and text. Training and serving share this one preprocessing path."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic
from tokenizers import Tokenizer

from etude_core.encoders.onnx_graphs import build_image_graph, build_text_graph
from etude_core.errors import EtudeError
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.storage.atomic_io import write_atomically
from etude_core.transport.frame_compression import resize_to_square
from etude_core.vision.thumbnails import make_thumbnail

MAX_TOKENS = 512  # BERT's maximum sequence length; the longest instruction fits
MAX_BATCH_SIZE = 32  # frames


def _quantize_to_int8(graph: onnx.ModelProto) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        # Seven-bit weights, because eight overflow the 16-bit sums of x86 processors without VNNI.
        quantize_dynamic(
            graph, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
        )
        return path.read_bytes()


def _load_cached_file[T](path: Path, load_file: Callable[[], T], build_content: Callable[[], bytes]) -> T:
    """Return `load_file()`, after writing `build_content()` to `path` if that is missing or fails to load."""
    if path.exists():
        with contextlib.suppress(Exception):  # the errors of ONNX Runtime and tokenizers have no other common base
            return load_file()
    write_atomically(path, build_content())
    return load_file()


class Encoders:
    """The frozen image and text encoders. Each is built into the cache, and loaded, on first use.

    `encode_text(text)` returns a cached sentence embedding, float32 [text_dim].
    """

    def __init__(self, spec: EncoderSpec, cache_directory: Path, device: str, thread_count: int = 1) -> None:
        self.spec = spec
        self.device = "cpu" if spec.precision == "int8" else device
        self.directory = spec.get_directory(cache_directory)
        self._cache_directory = cache_directory
        self._thread_count = thread_count
        self._io_bindings: dict[int, tuple[onnxruntime.IOBinding, onnxruntime.OrtValue]] = {}  # by batch size
        self.encode_text = lru_cache(maxsize=1024)(self._encode_text)

    def with_spec(self, spec: EncoderSpec) -> Encoders:
        """Return encoders for `spec` with the same cache directory, device and thread count."""
        return Encoders(spec, self._cache_directory, self.device, self._thread_count)

    def encode_image(self, image: np.ndarray) -> np.ndarray:
        """Encode one image, RGB uint8 [height, width, 3], to float16 [feature_dim]."""
        return self.encode_images([image])[0]

    def encode_images(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Encode RGB uint8 images [height, width, 3] of any sizes to float16 [images, feature_dim].

        Each row is the DINOv2 features followed by the flattened thumbnail.
        """
        resized = np.stack([resize_to_square(image, self.spec.size) for image in images])
        # Dynamic int8 quantization scales over the whole batch, so a frame's features would depend on the others.
        batch_size = 1 if self.spec.precision == "int8" else MAX_BATCH_SIZE
        features = np.concatenate(
            [self._run_image_model(resized[start : start + batch_size]) for start in range(0, len(resized), batch_size)]
        )
        return np.hstack([features, [*map(make_thumbnail, resized)]], dtype=np.float16)

    def _run_image_model(self, batch: np.ndarray) -> np.ndarray:
        """Run DINOv2 on `batch`. The input buffer on the device is allocated once per batch size."""
        if len(batch) not in self._io_bindings:
            binding = self._image_session.io_binding()
            self._io_bindings[len(batch)] = (
                binding,
                onnxruntime.OrtValue.ortvalue_from_shape_and_type(batch.shape, np.uint8, self.device),
            )
            binding.bind_output(self._image_session.get_outputs()[0].name, self.device)
        binding, pixels = self._io_bindings[len(batch)]
        pixels.update_inplace(batch)
        binding.bind_ortvalue_input("input", pixels)
        self._image_session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0].reshape(len(batch), -1)

    def _encode_text(self, text: str) -> np.ndarray:
        session, tokenizer = self._text_session
        return np.asarray(session.run(None, {"input": np.array(tokenizer.encode(text).ids, np.int64)})[0])

    @cached_property
    def _image_session(self) -> onnxruntime.InferenceSession:
        spec = self.spec
        half_precision = self.spec.precision == "fp16"
        return self._create_session(
            "images.onnx",
            lambda: build_image_graph(
                model=spec.image,
                image_size_px=spec.size,
                grid_size=spec.grid,
                layer_count=spec.layers,
                half_precision=half_precision,
            ),
        )

    @cached_property
    def _text_session(self) -> tuple[onnxruntime.InferenceSession, Tokenizer]:
        tokenizer_path = self.directory / "tokenizer.json"
        tokenizer = _load_cached_file(
            tokenizer_path,
            load_file=lambda: Tokenizer.from_file(str(tokenizer_path)),
            build_content=lambda: self.spec.text.fetch_file("tokenizer.json").read_bytes(),
        )
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return self._create_session("text.onnx", lambda: build_text_graph(self.spec.text)), tokenizer

    def _create_session(
        self, filename: str, build_graph: Callable[[], onnx.ModelProto]
    ) -> onnxruntime.InferenceSession:
        path = self.directory / filename

        def build_content() -> bytes:
            graph = build_graph()
            return _quantize_to_int8(graph) if self.spec.precision == "int8" else graph.SerializeToString()

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._thread_count
        # Spin-waiting between frames would take a core from the robot or the learner.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        provider = "CPUExecutionProvider"
        if self.device == "cuda":
            provider = "CUDAExecutionProvider"
            onnxruntime.preload_dlls()
        session = _load_cached_file(
            path, lambda: onnxruntime.InferenceSession(path, options, providers=[provider]), build_content
        )
        if provider not in session.get_providers():
            raise EtudeError("ONNX Runtime cannot use this GPU; update its driver, or pass --device cpu.")
        return session
