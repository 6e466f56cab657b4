"""The checkpoint of an online run, and the previous one, which replaces it if it is damaged."""

import shutil
from pathlib import Path

from msgspec import Struct

from etude_core.errors import DamagedFileError
from etude_core.nn.trainer import Trainer


class RunCheckpoints:
    """Saves and restores `trainer` at `path`. `problems` describes each file that `load_latest` could not use."""

    def __init__(self, trainer: Trainer, path: Path) -> None:
        self._trainer = trainer
        self._path = path
        self._previous_path = path.with_suffix(".previous.safetensors")
        self.problems: list[str] = []

    def save(self, state: Struct) -> None:
        """Keep the present checkpoint as the previous one, and write a new one with `state`."""
        if self._path.exists():
            self._previous_path.unlink(missing_ok=True)
            try:
                self._previous_path.hardlink_to(self._path)
            except OSError:  # the file system has no hard links
                shutil.copyfile(self._path, self._previous_path)
        self._trainer.save(self._path, state)

    def load_latest[T](self, state_type: type[T]) -> T | None:
        """Restore the latest intact checkpoint and return its state, or None if there is none.

        A damaged file gets the suffix `.damaged`, so that it never becomes the previous checkpoint.
        """
        if not self._path.exists() and self._previous_path.exists():
            self.problems.append(f"{self._path} is missing.")
        for path in filter(Path.exists, (self._path, self._previous_path)):
            try:
                return self._trainer.load_checkpoint(path, state_type)
            except DamagedFileError:
                self.problems.append(f"{path} is damaged.")
                path.replace(path.with_name(f"{path.name}.damaged"))
        return None
