"""Torch modules and helpers that the policy, the reward and the learner share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from etude_core.errors import DamagedFileError, EtudeError
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.storage.safetensors_io import load_tensors, save_tensors

MAX_PCA_SAMPLES = 1000
# Maps an `nn.Module` attribute name to its spelling in stored tensor keys, where the two differ.
# Add an entry whenever a parameter, persistent buffer or submodule is renamed. It applies to every module class.
STORED_ATTRIBUTE_NAMES: dict[str, str] = {
    "_observation_encoder": "_senses",
    "change_pca": "changes",
    "demo_layout_pca": "layouts",
    "ema_actor": "steady",
    "goal_encoder": "of_goal",
    "nearest_task_index": "kin",
    "observation_encoder": "senses",
    "pose_offset_matrix": "anchor",
    "proprio_mean": "body_mean",
    "proprio_scale": "body_scale",
    "proprio_statistics": "body",
    "scene_pca": "scenes",
    "state_action_encoder": "of_moment",
    "step_count": "done",
    "target": "slow",
    "task_is_rigid": "rigid",
    "task_layout_pca": "lens",
    "text_pca": "text",
    "value_range": "rise",
    "value_threshold": "floor",
}


def select_device(requested: str) -> str:
    """Resolve `requested` ("auto", "cpu" or "cuda") to "cpu" or "cuda"."""
    if requested == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if requested == "cuda":
        raise EtudeError("--device cuda needs an NVIDIA GPU and none was found; leave the flag out to use the CPU.")
    return "cpu"


def _get_stored_key(state_dict_key: str) -> str:
    return ".".join(STORED_ATTRIBUTE_NAMES.get(name, name) for name in state_dict_key.split("."))


def get_state_arrays(module: nn.Module) -> dict[str, np.ndarray]:
    """Return the state dict of `module` as arrays, under the stored tensor keys."""
    return {_get_stored_key(name): value.cpu().numpy() for name, value in module.state_dict().items()}


def load_state_arrays(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Load `arrays`, which has the stored tensor keys, into `module`."""
    state_dict_keys = {_get_stored_key(key): key for key in module.state_dict()}
    module.load_state_dict({state_dict_keys.get(name, name): torch.from_numpy(value) for name, value in arrays.items()})


class ModuleSpec(Struct, frozen=True):
    """The base of a model's stored configuration. `encoder` produced the features that it was trained on."""

    encoder: EncoderSpec


class CheckpointedModule[Spec: ModuleSpec](nn.Module):
    """A model that is constructed from its spec, and stored with it in one safetensors file."""

    spec_type: type[Spec]

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def save(self, path: Path) -> None:
        """Write the weights and the spec to `path` atomically."""
        save_tensors(path, get_state_arrays(self), self.spec)

    @classmethod
    def load(cls, path: Path, encoder: EncoderSpec) -> Self:
        """Load a model on the CPU in evaluation mode. Raise `EtudeError` unless it was trained on `encoder`."""
        if not path.exists():
            raise DamagedFileError(f"{path} is missing; restore it, or run `etude train`.")
        arrays, spec = load_tensors(path, cls.spec_type)
        if spec.encoder != encoder:
            raise EtudeError(f"{path} was trained on another encoder's features than this workspace's.")
        model = cls(spec)
        load_state_arrays(model, arrays)
        return model.eval()


class PcaProjection(nn.Module):
    """A frozen PCA projection that reduces encoder features to a size that a small network can learn from."""

    mean: Tensor
    axes: Tensor

    def __init__(self, feature_dim: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("axes", torch.zeros(feature_dim, component_count))

    def fit(self, samples: np.ndarray, reference_samples: np.ndarray | None = None) -> Self:
        """Fit to `samples` [rows, feature_dim], scaling the outputs to a mean variance of 1.

        Components that the samples do not span stay zero. If `samples` vary far less than `reference_samples`, the
        outputs are scaled down, since a network would otherwise overfit to them.
        """
        data = torch.as_tensor(samples[:: -(-len(samples) // MAX_PCA_SAMPLES)]).float()
        self.mean.copy_(data.mean(0))
        _, component_std, axes = torch.linalg.svd(data - data.mean(0), full_matrices=False)
        component_std = component_std[: self.axes.shape[1]] / len(data) ** 0.5
        component_std = component_std[component_std > 1e-4 * data.square().mean().sqrt()]
        # Partial whitening: full whitening would amplify the encoder's quantization noise to the level of the signal.
        self.axes.zero_()
        self.axes[:, : len(component_std)] = (
            axes[: len(component_std)].T / (component_std * component_std.mean()).sqrt()
        )
        if reference_samples is not None:
            self.axes *= min(1.0, 2 * float(samples.var(0).sum() / (reference_samples.var(0).sum() + 1e-9)) ** 0.5)
        return self

    def forward(self, features: np.ndarray) -> Tensor:
        """Project `features` [..., feature_dim] to [..., component_count]."""
        return (torch.tensor(features, device=self.mean.device).float() - self.mean) @ self.axes
