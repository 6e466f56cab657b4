"""A policy served over openpi's websocket protocol, on loopback."""

import contextlib
import threading
import urllib.request

import msgpack
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from etude_core.errors import EtudeError
from etude_core.transport.messages import EndOfEpisode, Observation, UsePolicy
from etude_core.transport.service import handle_request
from etude_policy.inference.policy_runner import PolicyRunner
from etude_policy.serving.openpi_server import OpenpiServer, require_api_key_unless_loopback
from tests.policy.test_base_policies import encode_array
from tests.support.toy_policies import HOME_POSE, get_robot_spec, render_frame, request_actions, save_sensitive_policy
from tests.support.toy_workspace import INSTRUCTION

pytestmark = pytest.mark.e2e

API_KEY = "test-key"


@pytest.fixture
def runner(workspace, sources, encoder_name):
    runner = PolicyRunner(workspace, "cpu")
    runner.use_policy(UsePolicy(save_sensitive_policy(sources, encoder_name)))
    return runner


@pytest.fixture
def address(workspace, launch, runner):
    """The host and port of an openpi server that forwards to `runner`."""
    stop_event = threading.Event()
    handlers = {Observation: runner.handle_observation, EndOfEpisode: runner.end_episode}
    policy_socket = launch.create_server("policy")

    def answer_requests():
        with contextlib.closing(policy_socket):
            while not stop_event.is_set():
                if request := policy_socket.receive(0.02):
                    handle_request(policy_socket, request, handlers)

    thread = threading.Thread(target=answer_requests, daemon=True)
    thread.start()
    openpi_server = OpenpiServer(launch.get_ipc_address("policy"), get_robot_spec(workspace), INSTRUCTION, API_KEY)
    with openpi_server.serve_clients("127.0.0.1", 0) as port:
        yield f"127.0.0.1:{port}"
    stop_event.set()
    thread.join()


@contextlib.contextmanager
def connect_client(address, api_key=API_KEY, **options):
    headers = {"Authorization": f"Api-Key {api_key}"}
    with connect(f"ws://{address}", additional_headers=headers, proxy=None, **options) as connection:
        assert msgpack.unpackb(connection.recv())["cameras"] == {"observation/eye": [48, 64, 3]}
        yield connection


def send_request(connection, image, state=HOME_POSE, **fields):
    """Return the actions, or the text of the server's error."""
    request = {"observation/eye": encode_array(image), "observation/state": encode_array(state)}
    connection.send(msgpack.packb(request | fields))
    if isinstance(reply := connection.recv(), str):
        return reply
    actions = msgpack.unpackb(reply)["actions"]
    return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])


def test_client_gets_chunks_and_its_episodes_are_separated(address, runner, workspace):
    with connect_client(address) as connection:
        first_actions = send_request(connection, render_frame(30))
        send_request(connection, render_frame(8), reset=True)
        # The same frame, later in an episode that started with another one.
        assert not np.allclose(send_request(connection, render_frame(30)), first_actions, atol=0.01)
        send_request(connection, render_frame(8), -HOME_POSE, reset=False)
        # A jump to the home pose starts an episode.
        np.testing.assert_array_equal(send_request(connection, render_frame(30)), first_actions)
    np.testing.assert_allclose(first_actions, request_actions(runner, workspace, "own", render_frame(30)), atol=1e-5)


def test_invalid_request_gets_its_cause_and_the_server_continues(address):
    frame = render_frame(8)
    for image, state, expected_error in (
        (frame, np.zeros(3), "must have 2 values"),
        (frame, HOME_POSE * np.nan, "finite"),
        (frame, np.full(len(HOME_POSE), 1e30), "magnitude of at most"),
        (frame / 255, HOME_POSE, "RGB bytes"),
        (frame[:, :48], HOME_POSE, "unpadded"),
    ):
        with connect_client(address) as connection:
            assert expected_error in send_request(connection, image, state)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://{address}/healthz").read() == b"OK\n"


@pytest.mark.parametrize("encoder_name", ["keypoints"])
def test_wrong_api_key_and_web_pages_are_rejected(address):
    for options in ({"api_key": "other"}, {"origin": "https://example.org"}):
        with pytest.raises(InvalidStatus), connect_client(address, **options):
            pass


def test_only_loopback_needs_no_api_key():
    require_api_key_unless_loopback("127.0.0.1", "")
    with pytest.raises(EtudeError, match="OPENPI_API_KEY"):
        require_api_key_unless_loopback("0.0.0.0", "")
