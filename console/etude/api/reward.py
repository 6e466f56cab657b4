"""Runs a workspace's reward in the caller's process, with the reward server's scoring code."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from etude.api.arguments import PathArgument, check_choice, resolve_workspace_root
from etude.api.workspace import Episode
from etude.cli.instruction_parser import parse_instruction
from etude.training.runs import require_latest_reward
from etude_core.errors import EtudeError
from etude_core.schema.instruction import Instruction
from etude_core.schema.task_names import find_task, list_tasks, replace_images
from etude_core.storage.workspace import Workspace
from etude_core.transport.service import Device


def _convert_frames(frames: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    if not isinstance(frames, Mapping) or not frames:
        raise EtudeError("frames must map at least one camera's name to its frames.")
    videos = {camera: np.asarray(video) for camera, video in frames.items()}
    for camera, video in videos.items():
        if video.dtype != np.uint8 or video.ndim != 4 or video.shape[3] != 3 or not video.size:
            raise EtudeError(
                f"frames[{camera!r}] must be uint8 [frames, height, width, 3], "
                f"and is {video.dtype} {list(video.shape)}."
            )
    frame_counts = {camera: len(video) for camera, video in videos.items()}
    if len(set(frame_counts.values())) > 1:
        raise EtudeError(f"frames must have the same count for every camera, and has {frame_counts}.")
    return videos


def _convert_states(states: ArrayLike | None, frame_count: int) -> np.ndarray:
    array = np.zeros((frame_count, 0)) if states is None else np.asarray(states, float)
    if array.ndim != 2 or len(array) != frame_count or not np.isfinite(array).all():
        raise EtudeError(f"states must be finite numbers [{frame_count}, values], and has shape {list(array.shape)}.")
    return array


class Reward:
    """A trained reward, as `load_reward` returns it. It is a context manager, and is not thread-safe.

    `name` is the model's name. Progress is in [0, 1], and each score depends only on the frames up to its own.
    """

    def __init__(self, workspace: Workspace, name: str, device: Device) -> None:
        # These load torch.
        from etude_core.nn.modules import select_device
        from etude_reward.scorer import RewardScorer

        self.name: str = name
        self._workspace = workspace
        self._scorer = RewardScorer(workspace, select_device(device))
        self._tasks = list_tasks(workspace.episodes.list_summaries())

    def _parse_instruction(self, raw_instruction: str) -> Instruction:
        """Parse `raw_instruction`, and give it the stored wording if it names one of the workspace's tasks."""
        instruction = parse_instruction(raw_instruction)
        task = find_task(self._tasks, instruction)
        return replace_images(task, instruction.images) if task else instruction

    def score_episode(self, episode: Episode | str, instruction: str | None = None) -> np.ndarray:
        """Return the progress [observations] at each of `episode.observation_steps`, as `etude score` computes it.

        Args:
            episode: An episode of this reward's workspace, or its name.
            instruction: The task to score against. None selects the episode's own.
        """
        record = self._workspace.episodes.load(episode if isinstance(episode, str) else episode.name)
        parsed_instruction = None if instruction is None else self._parse_instruction(instruction)
        return self._scorer.score_episode(self.name, record, parsed_instruction)

    def score_frames(
        self, frames: Mapping[str, ArrayLike], instruction: str, states: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the progress [frames] at each frame of a video that begins with an episode.

        Args:
            frames: RGB uint8 [frames, height, width, 3] by camera name, in the order of the robot's cameras.
            instruction: The task, with any images as `{mug.jpg}`.
            states: The robot's state [frames, state values]. Without it, a reward whose source is `value` or `both`
                falls back to its progress model.
        """
        videos = _convert_frames(frames)
        state_array = _convert_states(states, frame_count=len(next(iter(videos.values()))))
        return self._scorer.score_frames(self.name, videos, state_array, self._parse_instruction(instruction))

    def close(self) -> None:
        """Stop the reward plugin's process, if there is one."""
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def load_reward(path: PathArgument, *, device: Device = "auto") -> Reward:
    """Load the latest reward of the workspace `path` on `device`: "cpu", "cuda", or "auto" for a GPU if there is one.

    Raises:
        EtudeError: The workspace has no trained reward.
    """
    check_choice("device", device, Device)
    workspace = Workspace(resolve_workspace_root(path))
    return Reward(workspace, require_latest_reward(workspace), device)
