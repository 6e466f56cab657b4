"""Trains a reward's three models from stored episodes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.errors import EtudeError
from etude_core.nn.arm_segmenter import ArmSegmenter
from etude_core.nn.modules import ModuleSpec
from etude_core.nn.trainer import run_training
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import TrainReward
from etude_core.vision.thumbnails import compute_pooled_features, extract_thumbnails
from etude_reward.models.combined_reward import RewardInputs
from etude_reward.models.progress_model import ProgressModel, RewardSpec
from etude_reward.training import reachability_trainer
from etude_reward.training.progress_trainer import ProgressTrainer, TaskVideos
from etude_reward.training.segmenter_trainer import SegmenterTrainer

MIN_WRONG_OBJECT_DISTANCE_FRACTION = 0.15  # of a frame's side
# Value updates per progress update; with fewer, it orders steps correctly but misjudges distances.
VALUE_UPDATE_RATIO = 4


def load_reward_inputs(episode: Episode, instruction: Instruction, feature_cache: FeatureCache) -> RewardInputs:
    """Assemble the reward's inputs for `episode` under `instruction`, computing any features that are not cached."""
    states = np.array([tick.observed_state for tick in episode.observed_ticks])
    text_embedding = feature_cache.encoders.encode_text(instruction.encoder_text)
    return RewardInputs(
        feature_cache.get(episode),
        states,
        text_embedding,
        feature_cache.localizer.get_object_positions(episode, instruction),
    )


def _make_wrong_object_clips(demonstrations: list[RewardInputs]) -> Iterator[np.ndarray]:
    """Yield negative videos: each demonstration, pooled around the object positions of another episode."""
    for index, inputs in enumerate(demonstrations):
        for other in demonstrations[index + 1 :] + demonstrations[:index]:
            if (
                inputs.object_positions is None
                or other.object_positions is None
                or inputs.object_positions.shape != other.object_positions.shape
            ):
                continue
            if (
                np.linalg.norm(inputs.object_positions - other.object_positions, axis=2).min()
                > MIN_WRONG_OBJECT_DISTANCE_FRACTION
            ):
                yield from compute_pooled_features(inputs.features, other.object_positions).swapaxes(0, 1)
                break


class RewardTrainingPipeline:
    """Trains the reachability value, the arm segmenter and the progress model, resuming from checkpoints."""

    def __init__(self, request: TrainReward, workspace: Workspace, feature_cache: FeatureCache, device: str) -> None:
        self._request = request
        self._workspace = workspace
        self._feature_cache = feature_cache
        self._device = device
        self._episode_names = [*request.demonstrations.episodes, *request.demonstrations.other_robot_episodes]
        self._negative_embeddings = [
            *map(feature_cache.encoders.encode_text, request.demonstrations.negative_instructions)
        ]
        self._demonstrations: list[tuple[Episode, Instruction, RewardInputs]] = [
            (episode, instruction, load_reward_inputs(episode, instruction, feature_cache))
            for episode in map(workspace.episodes.load, self._episode_names)
            if episode.summary.outcome == "success" and len(episode.observed_ticks) > 1
            for instruction in episode.summary.instructions
        ]
        if not self._demonstrations:
            raise EtudeError("The reward needs at least one successful demonstration.")

    def _encode_paraphrases(self, instruction: Instruction) -> np.ndarray:
        return np.array(
            [
                *map(
                    self._feature_cache.encoders.encode_text,
                    self._request.demonstrations.get_instruction_texts(instruction),
                )
            ]
        )

    def _make_progress_trainer(self) -> ProgressTrainer:
        inputs_by_task = defaultdict[str, list[RewardInputs]](list)
        failure_videos = defaultdict[str, list[np.ndarray]](list)
        paraphrase_embeddings = {
            instruction.task_digest: self._encode_paraphrases(instruction) for _, instruction, _ in self._demonstrations
        }
        for _, instruction, inputs in self._demonstrations:
            inputs_by_task[instruction.task_digest].append(inputs)
        for episode in map(self._workspace.episodes.load, self._request.demonstrations.random_episodes):
            inputs = load_reward_inputs(episode, instruction := episode.summary.start.instruction, self._feature_cache)
            failure_videos[instruction.task_digest].extend(
                compute_pooled_features(inputs.features, inputs.object_positions).swapaxes(0, 1)
            )
        tasks = [
            TaskVideos(
                [
                    video
                    for inputs in task_inputs
                    for video in compute_pooled_features(inputs.features, inputs.object_positions).swapaxes(0, 1)
                ],
                paraphrase_embeddings[digest],
                [*failure_videos[digest], *_make_wrong_object_clips(task_inputs)],
            )
            for digest, task_inputs in inputs_by_task.items()
        ]
        feature_dims = tasks[0].videos[0].shape[1], tasks[0].paraphrase_embeddings.shape[1]
        torch.manual_seed(0)
        model = ProgressModel(
            RewardSpec(self._feature_cache.encoders.spec, *feature_dims, reward_source=self._request.reward_source)
        )
        return ProgressTrainer(model.to(self._device), tasks, self._request.steps, self._negative_embeddings)

    def _make_segmenter_trainer(self) -> SegmenterTrainer:
        """Use this robot's videos, or other robots' if there are none."""
        demonstrations = self._request.demonstrations
        episodes = map(
            self._workspace.episodes.load,
            [*demonstrations.episodes, *demonstrations.random_episodes] or demonstrations.other_robot_episodes,
        )
        episode_thumbnails = (
            extract_thumbnails(self._feature_cache.get(episode)).astype(np.uint8)
            for episode in episodes
            if len(episode.observed_ticks) > 1
        )
        videos = [video for thumbnails in episode_thumbnails for video in thumbnails.swapaxes(0, 1)]
        torch.manual_seed(0)
        return SegmenterTrainer(
            ArmSegmenter(ModuleSpec(self._feature_cache.encoders.spec)).to(self._device), videos, self._request.steps
        )

    def _make_reachability_trainer(self) -> reachability_trainer.ReachabilityTrainer | None:
        own_demonstrations = [
            row for row in self._demonstrations if row[0].header.episode in self._request.demonstrations.episodes
        ]
        if not own_demonstrations:
            return None
        robot_spec = own_demonstrations[-1][0].header.spec
        successes = [
            reachability_trainer.SuccessfulEpisode(
                inputs.value_inputs,
                self._encode_paraphrases(instruction),
                instruction.task_digest + instruction.image_digest,
            )
            for episode, instruction, inputs in own_demonstrations
            if episode.header.spec.embodiment_key == robot_spec.embodiment_key
        ]
        torch.manual_seed(0)
        model = reachability_trainer.make_reachability_model(
            successes, len(robot_spec.action_space.names), self._feature_cache.encoders.spec
        )
        return reachability_trainer.ReachabilityTrainer(
            model.to(self._device), successes, VALUE_UPDATE_RATIO * self._request.steps, self._negative_embeddings
        )

    def run(self) -> Iterator[int]:
        """Train and save the models, yielding overall progress from 0 to `request.steps`.

        The progress model is saved last, since its file marks the reward as complete.
        """
        name = self._request.model
        steps = self._request.steps
        workspace = self._workspace
        if value_trainer := self._make_reachability_trainer():
            checkpoint = workspace.get_model_path(f"{name}.value.training")
            for step_count in run_training(
                trainer=value_trainer,
                train_step=value_trainer.update,
                total_steps=VALUE_UPDATE_RATIO * steps,
                episodes=self._episode_names,
                checkpoint_path=checkpoint,
            ):
                yield step_count // (3 * VALUE_UPDATE_RATIO)
            value_trainer.calibrate_model().save(workspace.get_value_model_path(name))
        segmenter_trainer = self._make_segmenter_trainer()
        for step_count in run_training(
            trainer=segmenter_trainer,
            train_step=segmenter_trainer.update,
            total_steps=steps,
            episodes=self._episode_names,
            checkpoint_path=workspace.get_model_path(f"{name}.arm.training"),
        ):
            yield (steps + step_count) // 3
        segmenter_trainer.model.save(workspace.get_arm_segmenter_path(name))
        progress_trainer = self._make_progress_trainer()
        for step_count in run_training(
            trainer=progress_trainer,
            train_step=progress_trainer.update,
            total_steps=steps,
            episodes=self._episode_names,
            checkpoint_path=workspace.get_model_path(f"{name}.training"),
        ):
            yield (2 * steps + step_count) // 3
        progress_trainer.model.save(workspace.get_model_path(name))
