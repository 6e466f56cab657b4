"""A user's reward plugin, which scores stored episodes in place of the progress model."""

from pathlib import Path

import numpy as np

from etude_core.errors import EtudeError
from etude_core.plugins.process import PluginProcess, PluginSpec
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import Episode

PLUGIN_SCORING_TIMEOUT_S = 100.0  # per episode


class PluginReward:
    """Runs the plugin in a child process in `directory`, and restarts it if it has exited."""

    def __init__(self, plugin_spec: PluginSpec, directory: Path) -> None:
        self._display_name = f"The reward {plugin_spec.source}"
        self._plugin_arguments = (
            self._display_name,
            plugin_spec.source,
            dict[str, object](),
            plugin_spec.python,
            directory,
        )
        self._plugin = PluginProcess(*self._plugin_arguments)

    def score_episode(self, episode: Episode, instruction: Instruction | None = None) -> np.ndarray:
        """Return the plugin's progress, float32 [observed ticks] in [0, 1]. `instruction` replaces the episode's."""
        observations = [images for _, images in episode.iter_observations()]
        frames = {camera: np.stack([observation[camera] for observation in observations]) for camera in observations[0]}
        return self.score_frames(frames, instruction or episode.summary.start.instruction)

    def score_frames(self, frames: dict[str, np.ndarray], instruction: Instruction) -> np.ndarray:
        """Return the progress, float32 [frames] in [0, 1], of RGB uint8 [frames, height, width, 3] by camera."""
        if not self._plugin.is_alive:
            self._plugin = PluginProcess(*self._plugin_arguments)
        frame_count = len(next(iter(frames.values())))
        reply = self._plugin.call("progress", frames, instruction.model_text, timeout_s=PLUGIN_SCORING_TIMEOUT_S)
        progress = np.asarray(reply)
        if (
            progress.shape != (frame_count,)
            or progress.dtype.kind not in "biuf"
            or not np.all(np.abs(progress - 0.5) <= 0.5)
        ):
            raise EtudeError(f"{self._display_name} must give a number from 0 to 1 for each of {frame_count} frames.")
        return progress.astype(np.float32)

    def close(self) -> None:
        """Stop the plugin's process."""
        self._plugin.close()
