"""Launches the reward server to score stored episodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from etude.services.event_loop import start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.ui.keyboard import Keyboard
from etude.ui.state import Stage, UiState
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import EpisodeScores, ScoreEpisode, ServiceRole
from etude_core.transport.service import Device


@contextmanager
def launch_standalone_reward(
    workspace: Workspace, model_name: str, episode_count: int, device: Device, as_json: bool
) -> Iterator[Callable[[Episode], np.ndarray]]:
    """Yield a function that returns an episode's progress in [0, 1], [observed ticks].

    The display counts its calls up to `episode_count`. The server runs locally, even in a paired workspace.
    """
    ui_state = UiState(f"Scoring with {model_name}")
    modules: dict[ServiceRole, str] = {"reward": SERVER_MODULES["reward"]}
    with start_event_loop(
        workspace, device, modules, ui_state, Keyboard({}), as_json, allow_remote=False
    ) as event_loop:
        event_loop.initialize_services()
        with event_loop.track_stage(Stage("score", "Score", episode_count, "episodes")) as stage:

            def score_episode(episode: Episode) -> np.ndarray:
                request = ScoreEpisode(model_name, episode.summary.episode)
                scores = event_loop.clients.call("reward", request, EpisodeScores)
                stage.completed_count += 1
                return scores.progress

            yield score_episode
