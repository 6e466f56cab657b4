"""Trains the progress model on rewound clips, mismatched instructions and paraphrases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from etude_core.nn.trainer import Trainer
from etude_reward.models.progress_model import ProgressModel
from etude_reward.training import clip_sampling
from etude_reward.training.learning_rate_schedule import apply_learning_rate_decay

BATCH_SIZE = 48
LEARNING_RATE = 2e-3  # initial
MISMATCH_PROBABILITY = 0.3
FAILURE_CLIP_PROBABILITY = 0.15  # for a task with failure videos; without them, the model rewards random motion
FEATURE_NOISE_STD = 1.0  # in units of the projected features; prevents overfitting to a few demonstrations


@dataclass(frozen=True)
class TaskVideos:
    """One task's training data."""

    videos: list[np.ndarray]  # each [frames, pooled_dim]: one per demonstration and camera
    paraphrase_embeddings: np.ndarray  # [paraphrases, text_dim]
    failure_videos: Sequence[np.ndarray] = ()  # labeled with zero progress throughout


class ProgressTrainer(Trainer):
    """Trains a `ProgressModel` by regression on progress labels."""

    step_count: torch.Tensor

    def __init__(
        self,
        model: ProgressModel,
        tasks: list[TaskVideos],
        total_steps: int,
        negative_embeddings: Sequence[np.ndarray] = (),
    ) -> None:
        """Fit the model's PCA projections to `tasks`, and project the data.

        `negative_embeddings` are instructions that match no video. With a single task, they are the only mismatches.
        """
        super().__init__()
        self.model = model
        self._total_steps = total_steps
        videos = [video for task in tasks for video in (*task.videos, *task.failure_videos)]
        model.images.fit(changes := np.concatenate([video - video[0] for video in videos]))
        model.scenes.fit(np.array([video[0] for video in videos]), changes)
        text_embeddings = [task.paraphrase_embeddings for task in tasks] + [
            embedding[None] for embedding in negative_embeddings
        ]
        model.text.fit(np.concatenate(text_embeddings))

        def project_videos(videos: Sequence[np.ndarray]) -> list[tuple[torch.Tensor, torch.Tensor]]:
            return [(model.scenes(video[0]), model.images(video)) for video in videos]

        self._videos = [project_videos(task.videos) for task in tasks]
        self._failure_videos = [project_videos(task.failure_videos) for task in tasks]
        self._paraphrase_features = [model.text(embeddings) for embeddings in text_embeddings]
        self.register_buffer("step_count", torch.tensor(0))
        self.optimizers["model"] = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)

    def _sample_example(self, rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
        instruction_count = len(self._paraphrase_features)
        video_task = instruction_task = int(rng.integers(len(self._videos)))
        is_failure = bool(self._failure_videos[video_task]) and rng.random() < FAILURE_CLIP_PROBABILITY
        if not is_failure and instruction_count > 1 and rng.random() < MISMATCH_PROBABILITY:
            instruction_task = (video_task + int(rng.integers(1, instruction_count))) % instruction_count
        videos = (self._failure_videos if is_failure else self._videos)[video_task]
        scene, video = videos[rng.integers(len(videos))]
        frame_indices, labels = clip_sampling.sample_clip(len(video), rng)
        text = self._paraphrase_features[instruction_task][
            rng.integers(len(self._paraphrase_features[instruction_task]))
        ]
        return (
            text,
            scene,
            video[frame_indices],
            torch.tensor(labels * (video_task == instruction_task and not is_failure)).to(video),
        )

    def update(self) -> None:
        """Run one gradient step on `BATCH_SIZE` sampled clips."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        *inputs, labels = map(torch.stack, zip(*(self._sample_example(rng) for _ in range(BATCH_SIZE)), strict=True))
        apply_learning_rate_decay(self.optimizers["model"], LEARNING_RATE, int(self.step_count), self._total_steps)
        self.apply_gradients("model", (self.model(*inputs, FEATURE_NOISE_STD) - labels).square().mean())
        self.step_count += 1
