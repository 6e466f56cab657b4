"""The message codec and the request loop's handling of bad requests."""

import threading

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from etude_core.errors import EtudeError
from etude_core.transport.codec import Codec
from etude_core.transport.messages import (
    PROTOCOL,
    Acknowledgment,
    ActionChunk,
    EpisodeScores,
    Hello,
    Ready,
    TrainingProgress,
    TrainOnEpisode,
)
from etude_core.transport.service import serve_requests
from etude_core.transport.sockets import Client, Server, expect_reply


def to_memoryviews(frames):
    return [memoryview(frame) for frame in frames]


@given(arrays(st.sampled_from(["uint8", "float16", "float32", "float64"]), array_shapes(min_side=0)), st.booleans())
def test_arrays_round_trip(array, transposed):
    array = array.T if transposed else array
    received = Codec().decode(to_memoryviews(Codec().encode(1, EpisodeScores(array)))).progress
    assert (received.dtype, received.shape, received.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_arrays_are_not_copied():
    actions = np.ones((6, 4))
    assert np.shares_memory(
        Codec().decode(to_memoryviews(Codec().encode(1, ActionChunk(0, 0, actions, 0)))).actions, actions
    )


@pytest.fixture(scope="module")
def address():
    def stop_server(_):
        raise SystemExit

    def run_server():
        with pytest.raises(SystemExit):
            serve_requests(
                server,
                {
                    Hello: lambda _: Ready("cpu"),
                    TrainingProgress: lambda message: 1 / message.step_count,
                    Acknowledgment: stop_server,
                },
            )

    server = Server("inproc://service")
    thread = threading.Thread(target=run_server)
    thread.start()
    yield "inproc://service"
    client = Client("inproc://service")
    client.send_message(Acknowledgment())
    thread.join()


def encode_fields(**fields):
    return msgspec.msgpack.encode(fields)


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([b"etude/0", b"\1", encode_fields(type="Hello")], "one version"),
        ([b""], "one version"),
        ([PROTOCOL], "Malformed"),
        ([PROTOCOL, b"\1", b"\xc1"], "Malformed"),
        ([PROTOCOL, b"\1", encode_fields(type="Unknown")], "Malformed"),
        ([PROTOCOL, b"\1", encode_fields(type="TrainOnEpisode", episode="../elsewhere")], "Malformed"),
        ([PROTOCOL, b"\1", encode_fields(type="EpisodeScores", progress=[0, "object", [1]]), bytes(8)], "Malformed"),
        ([PROTOCOL, b"\1", encode_fields(type="EpisodeScores", progress=[0, "uint8", [9]]), bytes(8)], "Malformed"),
        ([PROTOCOL, b"\1", encode_fields(type="EpisodeScores", progress=[3, "uint8", [8]]), bytes(8)], "Malformed"),
        (Codec().encode(1, TrainOnEpisode("one")), "does not take TrainOnEpisode"),
        (Codec().encode(1, TrainingProgress(0)), "ZeroDivisionError"),
    ],
)
def test_bad_request_gets_an_error_reply_and_the_service_continues(address, frames, reason):
    client = Client(address)
    client.socket.send_multipart(frames, zmq.DONTWAIT)
    with pytest.raises(EtudeError, match=reason):
        expect_reply(client.receive(10)[1], Ready)
    assert client.call(Hello(), Ready, 10) == Ready("cpu")


def test_call_without_a_server_times_out():
    with pytest.raises(EtudeError, match="no answer"):
        Client("inproc://nobody").call(Hello(), Ready, 0.01)
