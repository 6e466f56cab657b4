"""Out-of-range requests and non-finite replies, for `serve policy` and `load_policy`."""

import numpy as np
import pytest

import etude
from etude_core.errors import EtudeError
from etude_core.transport.messages import ActionChunk
from etude_policy.serving.request_translation import make_reply
from tests.support.format_fixtures import copy_fixture_workspace


def test_out_of_range_state_is_rejected_and_the_policy_stays_usable(tmp_path, monkeypatch):
    workspace = copy_fixture_workspace("direct", tmp_path, monkeypatch)
    with etude.load_policy(workspace.root, device="cpu") as policy:
        request = {key: np.zeros(shape, np.uint8) for key, shape in policy.metadata["cameras"].items()}
        request["observation/state"] = np.zeros(len(policy.metadata["state"]))
        for key in ("observation/state", "observation/pose"):
            for value in (1e30, -1e30):
                with pytest.raises(EtudeError, match=rf"{key}\[0\] must have a magnitude of at most 1e\+12"):
                    policy.infer(request | {key: request["observation/state"] + value})
        assert np.isfinite(policy.infer(request)["actions"]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_actions_are_an_error(value):
    chunk = ActionChunk(generation=0, first_step=0, actions=np.array([[0.0], [value]]), policy_version=0)
    with pytest.raises(EtudeError, match="actions are not finite"):
        make_reply(chunk, 0.0)
