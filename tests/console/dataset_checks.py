"""Reads back what an import stored."""

import numpy as np
import pytest

from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from tests.support.in_process_cli import etude


def load_episodes(root):
    """Return every episode of the workspace `root`, oldest first."""
    store = Workspace(root).episodes
    return [store.load(summary.episode) for summary in store.list_summaries()]


def compute_mean_gray_levels(episode, camera):
    """Return the mean pixel value of each frame of `camera`."""
    return np.array([image.mean() for _, image in episode.iter_images(camera)])


def capture_import_error(workspace, dataset, *arguments):
    """Return the one-line message of an import that must fail and write no episode."""
    before = sorted(workspace.glob("episodes/**/*"))
    with pytest.raises(EtudeError) as error:
        etude(workspace, "import", dataset, *arguments)
    assert sorted(workspace.glob("episodes/**/*")) == before
    assert "\n" not in str(error.value)
    return str(error.value)
