"""The specification of the frozen encoders, and the download of their weights."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec

from etude_core.errors import EtudeError
from etude_core.hub_timeouts import limit_hub_timeouts


class PretrainedModelSpec(msgspec.Struct, frozen=True):
    """A published model at a fixed revision."""

    name: str  # a repository on the Hugging Face hub, or the absolute path of a directory
    revision: str = "main"

    def fetch_file(self, filename: str) -> Path:
        """Return the local path of the model's file `filename`, downloading it if necessary."""
        if Path(self.name).is_absolute():
            return Path(self.name, filename)
        # Imported here because the robot process, which never downloads, also imports this module.
        import huggingface_hub as hub

        limit_hub_timeouts()
        hub.logging.set_verbosity_error()
        try:
            if not hub.try_to_load_from_cache(self.name, filename, revision=self.revision):
                # Fail fast: with no connection, the download would retry for half a minute.
                url = hub.hf_hub_url(self.name, filename, revision=self.revision)
                hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:  # the hub propagates the exceptions of whichever HTTP library it uses
            raise EtudeError(
                f"Cannot download {self.name} from Hugging Face ({type(error).__name__}); "
                "check the connection, HF_ENDPOINT and HF_HUB_OFFLINE."
            ) from error


class EncoderSpec(msgspec.Struct, frozen=True):
    """The image and text encoders and their settings. Its JSON encoding is hashed into the cache path."""

    precision: Literal["int8", "fp16", "fp32"]
    image: PretrainedModelSpec = PretrainedModelSpec(
        "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    )
    text: PretrainedModelSpec = PretrainedModelSpec(
        "sentence-transformers/all-MiniLM-L12-v2", "a50ef00143b4d5391434df20ae11632588ac25be"
    )
    size: int = 112  # the input side in px, a multiple of the patch size times `grid`
    layers: int = 3  # the leading layers, which localize objects better than all twelve in a quarter of the time
    grid: int = 2  # patches are averaged into grid x grid cells

    def get_directory(self, cache_directory: Path) -> Path:
        """Return the directory of this encoder's ONNX files and cached features."""
        return (
            cache_directory
            / f"{self.size}px-{self.precision}-{hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]}"
        )

    def download_weights(self, cache_directory: Path) -> None:
        """Download the source files of each ONNX model that is not in the cache yet."""
        for model, onnx_filename, source_filenames in (
            (self.image, "images.onnx", ("config.json", "model.safetensors")),
            (self.text, "text.onnx", ("config.json", "model.safetensors", "tokenizer.json")),
        ):
            if not (self.get_directory(cache_directory) / onnx_filename).exists():
                for filename in source_filenames:
                    model.fetch_file(filename)
