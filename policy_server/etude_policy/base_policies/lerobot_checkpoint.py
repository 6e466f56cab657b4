"""A LeRobot checkpoint as a policy plugin. It runs under a Python that has LeRobot, and imports nothing of Etude's."""

import os
from typing import Any

import cv2
import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.processor.converters import policy_output_to_transition, transition_to_policy_action
from lerobot.utils.import_utils import register_third_party_plugins


class Checkpoint:
    """Runs the checkpoint at `path`. `inputs` maps the robot's `cameras` to the checkpoint's image keys."""

    def __init__(self, path: str, device: str, cameras: list[str], inputs: dict[str, str]) -> None:
        register_third_party_plugins()
        torch.set_num_threads(max(1, (os.cpu_count() or 1) - 2))  # leave one core each for the robot and the learner
        config = PreTrainedConfig.from_pretrained(path)
        config.device = device if torch.cuda.is_available() else "cpu"
        # The checkpoint holds the backbone's weights, and Etude blends overlapping chunks itself.
        for option in ("pretrained_backbone_weights", "temporal_ensemble_coeff"):
            if hasattr(config, option):
                setattr(config, option, None)
        self._config = config
        self._policy = get_policy_class(config.type).from_pretrained(path, config=config)
        self._preprocessor, self._postprocessor = make_pre_post_processors(
            config, path, preprocessor_overrides={"device_processor": {"device": config.device}}
        )
        self._cameras = self._match_cameras(cameras, inputs)

    def _match_cameras(
        self, cameras: list[str], inputs: dict[str, str]
    ) -> dict[str, tuple[str, tuple[int, int] | None]]:
        """Map each image key of the checkpoint's dataset to the robot's camera and the training width and height."""
        renamed = {
            new: old for step in self._preprocessor.steps for old, new in getattr(step, "rename_map", {}).items()
        }
        # A renamed camera has the model's shape, not the dataset's, and the model resizes it.
        sizes = {
            renamed.get(key, key): None if key in renamed else (feature.shape[2], feature.shape[1])
            for key, feature in self._config.image_features.items()
            if "empty_camera" not in key and (key in renamed or not renamed)
        }
        if len(sizes) == len(cameras) == 1:
            return {key: (cameras[0], size) for key, size in sizes.items()}
        cameras_by_key = {inputs.get(name.lower(), name).lower().rpartition(".")[2]: name for name in cameras}
        matches = {key: cameras_by_key.get(key.lower().rpartition(".")[2]) for key in sizes}
        if (missing_keys := [key for key, name in matches.items() if not name]) and not inputs:
            raise ValueError(
                f"it needs {missing_keys[0]} and the robot has {', '.join(cameras)}; pass --input OURS=THEIRS"
            )
        return {key: (name, sizes[key]) for key, name in matches.items() if name}

    def _predict_chunk(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return postprocessed actions [1, ticks, axes]."""
        policy = self._policy
        if self._config.n_obs_steps == 1 and hasattr(self._config, "chunk_size"):
            return self._postprocessor(
                transition_to_policy_action(policy_output_to_transition(policy.predict_action_chunk(batch)))
            )
        # A policy with an observation history fills it with the current observation, as at the start of an episode.
        actions: list[torch.Tensor] = []
        while not actions or policy.count_queued_actions():
            output = policy_output_to_transition(policy.select_action(dict(batch)))
            actions.append(self._postprocessor(transition_to_policy_action(output)))
        return torch.stack(actions, 1)

    @torch.inference_mode()
    def act(self, images: dict[str, np.ndarray], state: np.ndarray, instruction: str) -> np.ndarray:
        """Return actions [ticks, axes] for RGB uint8 `images` [height, width, 3] by camera and `state` [state_dim]."""
        state_feature = self._config.robot_state_feature
        if state_feature and state_feature.shape[0] != len(state) and not hasattr(self._config, "max_state_dim"):
            raise ValueError(f"it takes a state of {state_feature.shape[0]} values and the robot's has {len(state)}")
        frame = {"observation.state": state}
        for key, (name, size) in self._cameras.items():
            frame[key] = cv2.resize(images[name], size, interpolation=cv2.INTER_AREA) if size else images[name]
        for component in (self._policy, self._preprocessor, self._postprocessor):
            component.reset()
        batch = prepare_observation_for_inference(frame, torch.device(self._config.device), instruction)
        return self._predict_chunk(self._preprocessor(batch))[0].float().cpu().numpy()
