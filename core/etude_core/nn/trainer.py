"""Networks with their optimizers, their checkpoints, and a training loop that resumes from those."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from msgspec import Struct
from torch import Tensor, nn

from etude_core.errors import DamagedFileError, emit_warning
from etude_core.nn.modules import get_state_arrays, load_state_arrays
from etude_core.storage.safetensors_io import load_tensors, save_tensors

STEPS_PER_CHECKPOINT = 100


class Trainer(nn.Module):
    """Networks and their named optimizers, saved together in one file."""

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: dict[str, torch.optim.Optimizer] = {}

    def apply_gradients(self, optimizer_name: str, loss: Tensor) -> None:
        """Take one step of that optimizer on the scalar `loss`. No other parameters' gradients are computed."""
        optimizer = self.optimizers[optimizer_name]
        parameters = optimizer.param_groups[0]["params"]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient if gradient is None else gradient.contiguous()
        optimizer.step()

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of every optimizer."""
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate

    def save(self, path: Path, metadata: Struct) -> None:
        """Write the weights, the optimizers' states and `metadata` to `path`."""
        arrays = get_state_arrays(self)
        for name, optimizer in self.optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                arrays |= {f"{name}/{index}/{key}": value.cpu().numpy() for key, value in state.items()}
        save_tensors(path, arrays, metadata)

    def load_checkpoint[T](self, path: Path, metadata_type: type[T]) -> T:
        """Restore what `save` wrote to `path`, and return its metadata."""
        arrays, metadata = load_tensors(path, metadata_type)
        states: dict[str, dict[int, dict[str, Tensor]]] = {name: {} for name in self.optimizers}
        for array_key in [array_key for array_key in arrays if "/" in array_key]:
            name, index, key = array_key.split("/")
            states[name].setdefault(int(index), {})[key] = torch.from_numpy(arrays.pop(array_key))
        load_state_arrays(self, arrays)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states[name]})
        return metadata


class _TrainingState(Struct):
    steps: int
    episodes: list[str]


def restore_training(trainer: Trainer, episodes: list[str], checkpoint_path: Path) -> int:
    """Load the checkpoint if it is intact and was trained on `episodes`. Return its step count, or else 0."""
    try:
        if checkpoint_path.exists() and load_tensors(checkpoint_path, _TrainingState)[1].episodes == episodes:
            return trainer.load_checkpoint(checkpoint_path, _TrainingState).steps
    except DamagedFileError:
        emit_warning(f"{checkpoint_path} is damaged, so its training restarts from step 0.")
    return 0


def run_training(
    trainer: Trainer, train_step: Callable[[], object], total_steps: int, episodes: list[str], checkpoint_path: Path
) -> Iterator[int]:
    """Call `train_step` until `total_steps` are done, and yield the step count at each checkpoint.

    If `train_step` uses no random generator but torch's, an interruption does not change the result.
    """
    step_count = restore_training(trainer, episodes, checkpoint_path)
    while step_count < total_steps:
        torch.manual_seed(step_count)
        block_size = min(STEPS_PER_CHECKPOINT, total_steps - step_count)
        for _ in range(block_size):
            train_step()
        step_count += block_size
        trainer.save(checkpoint_path, _TrainingState(step_count, episodes))
        yield step_count
