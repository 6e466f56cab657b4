"""Scores episodes and videos with a workspace's rewards. It opens no socket."""

import itertools
import logging
from functools import cached_property

import numpy as np

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.plugins.process import PluginSpec
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_reward.models.combined_reward import CombinedReward, RewardInputs
from etude_reward.models.plugin_reward import PluginReward
from etude_reward.training.pipeline import load_reward_inputs

logger = logging.getLogger(__name__)


class RewardScorer:
    """Loads each model and starts each plugin on first use."""

    def __init__(self, workspace: Workspace, device: str) -> None:
        self._workspace = workspace
        self._device = device
        self._models: dict[str, CombinedReward] = {}
        self._plugins: dict[PluginSpec, PluginReward] = {}

    @cached_property
    def feature_cache(self) -> FeatureCache:
        """The workspace's feature cache, with its encoders."""
        return FeatureCache(Encoders(self._workspace.get_encoder_spec(), self._workspace.cache_directory, self._device))

    def get_model(self, name: str) -> CombinedReward:
        """Return the reward model `name`."""
        if name not in self._models:
            logger.info("Loading the reward model %s", name)
            encoder_spec = self.feature_cache.encoders.spec
            self._models[name] = CombinedReward.load(self._workspace, name, encoder_spec, self._device)
        return self._models[name]

    def unload_model(self, name: str) -> None:
        """Make the next use of the model `name` read its file again."""
        self._models.pop(name, None)

    def _get_plugin(self, name: str) -> PluginReward | None:
        if not (plugin_spec := self._workspace.get_reward_plugin(name)):
            return None
        if plugin_spec not in self._plugins:
            self._plugins[plugin_spec] = PluginReward(plugin_spec, self._workspace.root)
        return self._plugins[plugin_spec]

    def score_episode(self, name: str, episode: Episode, instruction: Instruction | None = None) -> np.ndarray:
        """Return the progress [observed ticks] in [0, 1] by the reward `name`. `instruction` replaces the episode's."""
        instruction = instruction or episode.summary.start.instruction
        if plugin := self._get_plugin(name):
            return plugin.score_episode(episode, instruction)
        return self.get_model(name).compute_progress(load_reward_inputs(episode, instruction, self.feature_cache))

    def score_frames(
        self, name: str, frames: dict[str, np.ndarray], states: np.ndarray, instruction: Instruction
    ) -> np.ndarray:
        """Return the progress [frames] in [0, 1] by the reward `name`.

        `frames` are RGB uint8 [frames, height, width, 3] by camera, and `states` are [frames, values].
        """
        if plugin := self._get_plugin(name):
            return plugin.score_frames(frames, instruction)
        encoders = self.feature_cache.encoders
        features = encoders.encode_images(list(itertools.chain(*zip(*frames.values(), strict=True))))
        first_images = [video[0] for video in frames.values()]
        inputs = RewardInputs(
            features=features.reshape(len(states), len(frames), -1),
            states=states,
            text_embedding=encoders.encode_text(instruction.encoder_text),
            object_positions=self.feature_cache.localizer.locate_objects(instruction, first_images),
        )
        return self.get_model(name).compute_progress(inputs)

    def close(self) -> None:
        """Stop the plugins' processes."""
        while self._plugins:
            self._plugins.popitem()[1].close()
