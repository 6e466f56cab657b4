"""A trained reward: the progress model and the reachability value, blended according to `reward_source`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from etude_core.nn.reachability_value import ReachabilityValue, ValueInputs
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.storage.model_files import has_optional_model
from etude_core.storage.workspace import Workspace
from etude_core.vision.thumbnails import compute_pooled_features
from etude_reward.models.progress_model import ProgressModel

VALUE_WEIGHT_BY_SOURCE = {"rewind": 0.0, "value": 1.0, "both": 0.5}
MIN_WARNING_TIME_FRACTION = 0.4  # of a typical success's duration; before this, the value is uninformative
OVERDUE_TIME_FACTOR = 1.5  # an episode is overdue after this multiple of a typical success's duration
MIN_OVERDUE_PROGRESS = 0.4  # an overdue episode with less progress gets a warning
UNREACHABLE_WARNING = "This instruction looks out of the policy's reach here; demonstrations would help."
LIKELY_FAILURE_WARNING = "This episode looks as if it is going wrong."


@dataclass(frozen=True)
class RewardInputs:
    """An episode from its first frame on, and its instruction."""

    features: np.ndarray  # [frames, cameras, feature_dim]
    states: np.ndarray  # [frames, state_dim]
    text_embedding: np.ndarray  # [text_dim]
    object_positions: np.ndarray | None  # [objects, cameras, 2]; None for a text-only instruction

    @property
    def value_inputs(self) -> ValueInputs:
        """The same episode as the reachability value's input."""
        return ValueInputs(
            compute_pooled_features(self.features), self.states, self.text_embedding, self.object_positions
        )


@dataclass(frozen=True)
class CombinedReward:
    """Predicts an episode's progress as a weighted mean of two models' predictions."""

    progress_model: ProgressModel
    value_model: ReachabilityValue | None  # None if there were no demonstrations of this robot

    @classmethod
    def load(cls, workspace: Workspace, name: str, encoder_spec: EncoderSpec, device: str) -> Self:
        """Load the reward `name` onto `device`."""
        value_model = (
            ReachabilityValue.load(path, encoder_spec).to(device)
            if has_optional_model(path := workspace.get_value_model_path(name))
            else None
        )
        return cls(ProgressModel.load(workspace.get_model_path(name), encoder_spec).to(device), value_model)

    def compute_values(self, inputs: RewardInputs) -> np.ndarray | None:
        """Return the reachability values [frames] in nats.

        Return None if there is no value model, or if the cameras or the state are those of another robot.
        """
        spec = self.value_model.spec if self.value_model else None
        is_same_robot = spec and (spec.camera_count, spec.state_dim) == (
            inputs.features.shape[1],
            inputs.states.shape[1],
        )
        return self.value_model.compute_values(inputs.value_inputs) if self.value_model and is_same_robot else None

    def blend_progress(self, model_progress: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        """Blend `model_progress` [n], of the last n frames, with the progress implied by `values` [frames]."""
        if self.value_model is None or values is None:
            return model_progress
        value_weight = VALUE_WEIGHT_BY_SOURCE[self.progress_model.spec.reward_source]
        return (1 - value_weight) * model_progress + value_weight * self.value_model.compute_progress(values)[
            -len(model_progress) :
        ]

    def compute_progress(self, inputs: RewardInputs) -> np.ndarray:
        """Return the progress [frames] in [0, 1] at each frame of `inputs`."""
        values = self.compute_values(inputs) if VALUE_WEIGHT_BY_SOURCE[self.progress_model.spec.reward_source] else None
        return self.blend_progress(
            self.progress_model.predict_progress(
                inputs.text_embedding, compute_pooled_features(inputs.features, inputs.object_positions)
            ),
            values,
        )

    def get_warning(self, values: np.ndarray | None) -> str:
        """Return a warning for the operator from an episode's `values` [frames] so far, or ""."""
        if (
            self.value_model is None
            or values is None
            or (elapsed_fraction := len(values) / self.value_model.spec.typical_decision_count)
            < MIN_WARNING_TIME_FRACTION
        ):
            return ""
        if values.max() < float(self.value_model.value_threshold):
            return UNREACHABLE_WARNING
        is_overdue = (
            elapsed_fraction > OVERDUE_TIME_FACTOR
            and self.value_model.compute_progress(values)[-1] < MIN_OVERDUE_PROGRESS
        )
        return LIKELY_FAILURE_WARNING if is_overdue or values[-1] < float(self.value_model.value_threshold) else ""
