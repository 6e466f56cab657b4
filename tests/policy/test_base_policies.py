"""Base policies: their clients, and the execution of their chunks."""

import contextlib
import queue
import socket
import threading

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.server import serve

from etude_core.base_policy_resolver import resolve_base_policy
from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.transport.messages import Observation
from etude_policy.base_policies.chunk_broker import BaseActionWindow, ChunkBroker
from etude_policy.base_policies.frozen_policy import FrozenPolicy
from tests.support.factories import BIMANUAL, INSTRUCTION, SLIDER

IMAGES = {"top": np.full((48, 64, 3), 7, np.uint8), "side": np.zeros((48, 48, 3), np.uint8)}
STATE = np.arange(12.0)


def encode_array(array):
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


@contextlib.contextmanager
def start_openpi_server(make_reply):
    """Serve on a free local port. `make_reply` returns an array, an error text, or None for no reply."""

    def handle_connection(connection):
        connection.send(msgpack.packb({}))
        for message in connection:
            if (reply := make_reply(msgpack.unpackb(message), connection.request.headers)) is not None:
                connection.send(reply if isinstance(reply, str) else msgpack.packb({"actions": encode_array(reply)}))

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def open_frozen_policy(base, directory=None):
    return contextlib.closing(FrozenPolicy(base, BIMANUAL, directory, "cpu"))


def test_openpi_request_uses_the_input_mapping_and_api_key(monkeypatch):
    monkeypatch.setenv("OPENPI_API_KEY", "sesame")
    received_requests = []
    chunk = np.ones((5, 12), np.float32)
    inputs = {"top": "observation/image", "state[:11]": "joints", "state[11:]": "gripper"}
    with (
        start_openpi_server(lambda *request: received_requests.append(request) or chunk) as address,
        open_frozen_policy(BasePolicySpec("openpi", address, input_mapping=inputs)) as base,
    ):
        np.testing.assert_array_equal(base.act(IMAGES, STATE, "wave"), chunk)
    ((request, headers),) = received_requests
    assert headers["Authorization"] == "Api-Key sesame"
    assert set(request) == {"observation/image", "observation/side", "joints", "gripper", "prompt"}
    assert (request["observation/image"][b"data"], request["prompt"]) == (IMAGES["top"].tobytes(), "wave")
    assert request["gripper"][b"data"] == np.float32(11).tobytes()


@pytest.mark.parametrize(
    ("reply", "expected_error"),
    [
        (None, "hangs"),
        (np.zeros((5, 7)), r"shape \[5, 7\], and this robot takes \[ticks, 12\]"),
        (np.full((5, 12), np.nan), "finite"),
        ("Traceback:\n  ...\nKeyError: 'observation/image'\n", "KeyError: 'observation/image'.*--input"),
    ],
)
def test_server_error_is_reported_and_the_next_request_succeeds(reply, expected_error):
    replies = [np.ones((5, 12)), reply]
    with (
        start_openpi_server(lambda *_: replies.pop()) as address,
        open_frozen_policy(BasePolicySpec("openpi", address, timeout_s=0.1 if reply is None else 5)) as base,
    ):
        with pytest.raises(EtudeError, match=f"{address}.*{expected_error}"):
            base.act(IMAGES, STATE, "wave")
        assert base.act(IMAGES, STATE, "wave").all()


def test_silent_server_times_out():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent_server,
        open_frozen_policy(
            BasePolicySpec("openpi", f"ws://127.0.0.1:{silent_server.getsockname()[1]}", timeout_s=0.01)
        ) as base,
        pytest.raises(EtudeError, match="hangs"),
    ):
        base.act(IMAGES, STATE, "wave")


def test_checkpoint_is_resolved_in_a_training_directory_and_fingerprinted(tmp_path):
    with pytest.raises(EtudeError, match="not a LeRobot checkpoint"):
        resolve_base_policy(source=str(tmp_path), workspace=tmp_path, python="", input_mapping={}, timeout_s=5)
    (checkpoint := tmp_path / "checkpoints/last/pretrained_model").mkdir(parents=True)
    (checkpoint / "config.json").touch()
    (checkpoint / "model.safetensors").write_text("first")
    base = resolve_base_policy(source=str(tmp_path), workspace=tmp_path, python="", input_mapping={}, timeout_s=5)
    base.check_weights_unchanged()
    (checkpoint / "model.safetensors").write_text("later")
    with pytest.raises(EtudeError, match="has changed"):
        base.check_weights_unchanged()


def make_observation(spec, step, pose, generation=0):
    pose = tuple(pose)
    return Observation(
        robot="r",
        episode="e",
        spec=spec,
        instruction=INSTRUCTION,
        purpose="practice",
        seed=0,
        step=step,
        images={},
        state=pose,
        pose=pose,
        generation=generation,
        first_step=step + spec.lead_ticks,
    )


def test_fast_base_policy_is_executed_unchanged_from_its_first_action():
    chunk = np.linspace(-1, 1, 10)[:, None]
    with contextlib.closing(ChunkBroker(lambda *_: chunk)) as broker:
        for step, expected in ((0, chunk[:4]), (4, chunk[1:5])):  # the second chunk's first tick is already committed
            broker.submit_observation(observation := make_observation(SLIDER, step, [0]))
            np.testing.assert_array_equal(
                broker.get_action_window(observation, None).apply_residual(np.zeros(1), SLIDER.action_space), expected
            )


def test_base_policy_error_is_raised_and_cleared_by_a_new_generation():
    def raise_error(*_):
        raise EtudeError("The base hangs.")

    with contextlib.closing(ChunkBroker(raise_error)) as broker:
        broker.submit_observation(observation := make_observation(SLIDER, 0, [0]))
        with pytest.raises(EtudeError, match="hangs"):
            broker.get_action_window(observation, None)
        assert not broker.get_action_window(make_observation(SLIDER, 4, [0], generation=3), 0).has_actions


class SlowBasePolicy:
    """A base policy that replies when the test releases it, and moves at a constant speed from the observed state."""

    def __init__(self):
        self.broker = ChunkBroker(self._act)
        self._started = queue.SimpleQueue()
        self._released = queue.SimpleQueue()

    def _act(self, images, state, instruction):
        self._started.put(True)
        self._released.get()
        return state + 0.005 * np.arange(1, 51)[:, None]

    def start_inference(self, observation):
        self.broker.submit_observation(observation)
        self._started.get()

    def finish_inference(self, observation):
        self._released.put(True)
        with self.broker._condition:
            self.broker._condition.wait_for(
                lambda: self.broker._latest_result and self.broker._latest_result.observation is observation
            )


def test_latency_of_two_decisions_skips_no_action_and_causes_no_pause():
    base = SlowBasePolicy()
    lead = BIMANUAL.lead_ticks
    ticks = BIMANUAL.chunk_ticks
    # `sent_actions` holds the pose before each step.
    sent_actions = [np.zeros(12)] * (1 + lead)
    pending_observation = None
    for step in range(0, 12 * ticks, ticks):
        observation = make_observation(BIMANUAL, step, sent_actions[-1])
        if step % (2 * ticks) == 0:
            if pending_observation:
                base.finish_inference(pending_observation)
            base.start_inference(pending_observation := make_observation(BIMANUAL, step, sent_actions[step]))
        sent_actions += list(
            base.broker.get_action_window(observation, 0).apply_residual(np.zeros(12), BIMANUAL.action_space)
        )
    speeds = np.diff(np.array(sent_actions)[:, 0])
    assert not speeds[: 2 * ticks + lead].any()
    np.testing.assert_allclose(speeds[2 * ticks + lead :], 0.005)


def test_chunk_from_before_a_takeover_is_discarded():
    base = SlowBasePolicy()
    base.start_inference(before := make_observation(BIMANUAL, 0, np.zeros(12)))
    base.finish_inference(before)
    window = base.broker.get_action_window(make_observation(BIMANUAL, 8, np.full(12, 0.5), generation=2), 0)
    np.testing.assert_array_equal(window.apply_residual(np.ones(12), BIMANUAL.action_space), np.full((8, 12), 0.5))


def test_offset_to_a_new_chunk_is_removed_linearly():
    chunks = [np.full((50, 12), 0.08), np.zeros((50, 12))]
    with contextlib.closing(ChunkBroker(lambda *_: chunks.pop())) as broker:
        for step in (0, 8):
            broker.submit_observation(observation := make_observation(BIMANUAL, step, np.zeros(12)))
            window = broker.get_action_window(observation, None)
    np.testing.assert_allclose(window.actions[:, 0], 0.01 * np.arange(1, 9))


@given(st.integers(0, 2**32))
def test_base_action_plus_residual_respects_the_limits(seed):
    rng = np.random.default_rng(seed)
    space = BIMANUAL.action_space
    pose = rng.uniform(-1, 1, 12)
    actions = BaseActionWindow(rng.normal(0, 5, (8, 12)), pose, True).apply_residual(rng.uniform(-2, 2, 12), space)
    assert np.abs(actions).max() <= 1
    assert np.abs(np.diff([pose, *actions], axis=0)).max() <= 0.02 + 1e-12
