"""The parts of the Python interface that need no trained model."""

import subprocess
import sys

import numpy as np
import pytest

import etude
from etude_core.storage.workspace import Workspace
from tests.support.factories import INSTRUCTION, write_episode

ACTIONS = [0.5, 1.0, -0.25, 0.75, 0.5]


@pytest.fixture
def root(tmp_path):
    write_episode(Workspace(tmp_path).episodes, "first", ACTIONS)
    return tmp_path


def test_episode_arrays_have_one_row_for_each_step(root):
    workspace = etude.open_workspace(str(root))
    (episode,) = workspace.list_episodes()
    assert (episode.name, episode.instruction, episode.outcome) == ("first", INSTRUCTION.text, "success")
    np.testing.assert_array_equal(episode.actions[:, 0], ACTIONS)
    assert episode.states.shape == (episode.step_count, len(episode.state_names))
    assert episode.is_operator.shape == (episode.step_count,)
    (frames,) = episode.frames.values()
    assert (frames.dtype, len(frames), frames.shape[3]) == (np.uint8, episode.step_count, 3)
    assert etude.open_workspace(workspace).get_episode("first").name == "first"
    with pytest.raises(etude.EtudeError, match="camera is 'rear'"):
        episode.iter_frames("rear")


def test_invalid_arguments_are_named(root):
    for function, path, arguments, expected_text in (
        (etude.open_workspace, root / "missing", {}, "not a directory"),
        (etude.open_workspace, root / "episodes", {}, "not a workspace"),
        (etude.load_policy, root, {}, "no trained policy"),
        (etude.load_policy, root, {"device": "gpu"}, "device is 'gpu'"),
        (etude.load_reward, root, {}, "no reward model"),
        (etude.train, root, {"part": "both"}, "part is 'both'"),
        (etude.train, root, {"settings": {"sac.gama": 0.9}}, "gama"),
        (etude.train, root, {}, "no successful demonstration"),
    ):
        with pytest.raises(etude.EtudeError, match=expected_text):
            function(path, **arguments)
    assert not Workspace(root).log_directory.exists()  # no service started


@pytest.mark.e2e
def test_import_is_lazy_and_reading_episodes_loads_no_torch(root):
    script = """
import sys
import etude
assert not {"numpy", "etude_core"} & sys.modules.keys()
from etude import *
open_workspace(sys.argv[1]).list_episodes()[0].frames
assert not {"torch", "onnxruntime"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, root], check=True)
