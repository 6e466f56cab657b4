"""Read-only access to a workspace's episodes as arrays."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from etude.api.arguments import PathArgument, resolve_workspace_root
from etude.datasets.frame_alignment import iter_action_frames
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodePurpose, EpisodeSummary, Outcome
from etude_core.storage import episode_store
from etude_core.storage import workspace as workspace_store


class Episode:
    """One stored episode. Row `i` of `states`, `actions` and each camera's frames belongs to step `i`.

    The attributes come from its summary. The properties read its journal or its videos on first use.
    """

    def __init__(self, store: episode_store.EpisodeStore, summary: EpisodeSummary) -> None:
        self._store = store
        self.name: str = summary.episode
        self.instruction: str = summary.start.instruction.text
        self.purpose: EpisodePurpose = summary.start.purpose
        self.outcome: Outcome = summary.outcome
        self.step_count: int = summary.step_count
        self.duration_s: float = summary.duration_s

    def __repr__(self) -> str:
        return f"Episode({self.name!r}, {self.instruction!r}, {self.purpose}, {self.outcome}, {self.step_count} steps)"

    @cached_property
    def _record(self) -> episode_store.Episode:
        return self._store.load(self.name)

    @property
    def rate_hz(self) -> float:
        """The steps per second."""
        return self._record.header.spec.rate_hz

    @property
    def camera_names(self) -> tuple[str, ...]:
        """The keys of `frames`."""
        return tuple(camera.name for camera in self._record.header.spec.cameras)

    @property
    def state_names(self) -> tuple[str, ...]:
        """The name of each column of `states`."""
        return self._record.header.spec.state_names

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each column of `actions`."""
        return self._record.header.spec.action_space.names

    @cached_property
    def states(self) -> np.ndarray:
        """The measured state before each action, float32 [steps, state values], in the robot's units."""
        rows = [tick.inputs.state for tick in self._record.ticks if tick.motion]
        return np.array(rows, np.float32).reshape(len(rows), len(self.state_names))

    @cached_property
    def actions(self) -> np.ndarray:
        """The actions that were sent, after takeovers and limits, float32 [steps, axes], in the robot's units."""
        rows = [tick.motion.sent_action for tick in self._record.ticks if tick.motion]
        return np.array(rows, np.float32).reshape(len(rows), len(self.action_names))

    @cached_property
    def is_operator(self) -> np.ndarray:
        """Whether the operator gave each action, bool [steps]."""
        return np.array([tick.motion.source == "operator" for tick in self._record.ticks if tick.motion], bool)

    @cached_property
    def observation_steps(self) -> np.ndarray:
        """The step of each decision of the policy and of the final observation, int [observations]."""
        return np.array([tick.step for tick in self._record.observed_ticks], int)

    @cached_property
    def frames(self) -> dict[str, np.ndarray]:
        """Each camera's latest frame at each step, RGB uint8 [steps, height, width, 3].

        They stay in memory as long as this object does. `iter_frames` holds one frame at a time.
        """
        return {
            camera.name: np.stack(list(self.iter_frames(camera.name)))
            if self.step_count
            else np.zeros((0, camera.height, camera.width, 3), np.uint8)
            for camera in self._record.header.spec.cameras
        }

    def iter_frames(self, camera: str) -> Iterator[np.ndarray]:
        """Return an iterator over the latest frame of `camera` at each step, RGB uint8 [height, width, 3]."""
        if camera not in self.camera_names:
            raise EtudeError(f"camera is {camera!r}, but episode {self.name} has {', '.join(self.camera_names)}.")
        return iter_action_frames(self._record, camera)


class Workspace:
    """A workspace, opened for reading. It takes no lock, so a command can run in it at the same time."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._store = workspace_store.Workspace(root).episodes

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def __fspath__(self) -> str:
        return str(self.root)

    def list_episodes(self) -> list[Episode]:
        """Return every finished episode, oldest first, whatever its label."""
        return [Episode(self._store, summary) for summary in self._store.list_summaries()]

    def get_episode(self, name: str) -> Episode:
        """Return the episode `name`. Raise `EtudeError` if there is none."""
        return Episode(self._store, self._store.read_summary(name))


def open_workspace(path: PathArgument) -> Workspace:
    """Open the workspace in the directory `path`. Raise `EtudeError` if it is not one."""
    return Workspace(resolve_workspace_root(path))
