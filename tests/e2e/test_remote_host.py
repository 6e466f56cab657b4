"""A toy rig whose models run under `etude serve`, and the requests that the host accepts."""

import contextlib
import socket
import time
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import zmq
from msgspec.structs import replace

from etude.training.runs import TrainingRun
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome
from etude_core.storage.workspace import Workspace
from etude_core.transport import file_transfer
from etude_core.transport.codec import Codec
from etude_core.transport.messages import (
    PROTOCOL,
    Acknowledgment,
    EpisodeScores,
    FileChunk,
    FileChunkRequest,
    Hello,
    Ready,
)
from etude_core.transport.pairing import HOST_SERVICES, Pairing
from etude_core.transport.sockets import MAX_MESSAGE_BYTES, Client, Server, expect_reply
from tests.support.cli_driver import CliDriver, HostProcess, wait_until
from tests.support.episode_audit import count_duplicated_episodes, find_lost_episodes
from tests.support.in_process_cli import etude
from tests.support.scripted_operator import ScriptedOperator
from tests.support.toy_workspace import make_toy_workspace

TRAINING_TOML = "[perception]\nupdates = 5\nonline_updates = 2\nimage_size_px = 56\n"


@dataclass(frozen=True)
class RemoteHost:
    robot_workspace: Workspace
    host_workspace: Workspace
    host: HostProcess
    pairing: Pairing


@dataclass(frozen=True)
class PracticeSession:
    run: TrainingRun
    labels: dict[str, Outcome]  # by episode
    mapped_libraries: set[str]  # of the console and the robot process
    targets_at_hold: str  # all that the arm had been sent
    targets_after_restart: str
    screen_text: str


def find_child_process(process, module: str) -> psutil.Process:
    return next(child for child in psutil.Process(process.pid).children() if module in child.cmdline())


@pytest.fixture(scope="module")
def remote_host(tiny_encoder, tmp_path_factory):
    """A robot's workspace that is paired with a host, and trained there."""
    workspace = make_toy_workspace(tmp_path_factory.mktemp("robot"))
    workspace.pin_encoder_spec(tiny_encoder)
    (workspace.root / "training.toml").write_text(TRAINING_TOML)
    with contextlib.closing(HostProcess(tmp_path_factory.mktemp("host"))) as host:
        command, address, code = host.pair_arguments
        etude(workspace.root, command, address, code.upper())
        etude(workspace.root, "train", "--updates", "20")
        yield RemoteHost(workspace, Workspace(host.root), host, Pairing.load(workspace.root))


@pytest.fixture(scope="module")
def practice_session(remote_host: RemoteHost) -> PracticeSession:
    """Two episodes of practice. The policy server and the learner are killed in the second."""
    workspace = remote_host.robot_workspace
    pairing = remote_host.pairing
    targets_path = workspace.root / "sent"
    labels: dict[str, Outcome] = {}

    def label_failure():
        time.sleep(0.7)
        labels[max(directory.name for directory in workspace.episodes.root.iterdir())] = "failure"
        assert operator.label_episode("f")

    with CliDriver(workspace.root, "practice") as cli:
        operator = ScriptedOperator(cli)
        operator.advance_to_policy_control()
        label_failure()
        operator.advance_to_policy_control()
        processes = [psutil.Process(cli.process.pid), find_child_process(cli.process, "etude_robot")]
        mapped_libraries = {mapping.path for process in processes for mapping in process.memory_maps()}
        time.sleep(0.5)
        servers = [find_child_process(remote_host.host.process, module) for module in ("etude_policy", "etude_learner")]
        for server in servers:
            server.kill()
        wait_until(lambda: operator.current_prompt.startswith("HELD"))
        targets_at_hold = targets_path.read_text()
        with contextlib.closing(Client(pairing.host_address.get_url("policy"), pairing)) as client:
            client.call(Hello(), Ready, 40)
        time.sleep(1)
        targets_after_restart = targets_path.read_text()
        operator.advance_to_policy_control()
        label_failure()
        operator.advance_to_policy_control()
        run = TrainingRun.load(workspace, None)
        wait_until(lambda: run.versions[-1] == 2)
        return PracticeSession(
            run=run,
            labels=labels,
            mapped_libraries=mapped_libraries,
            targets_at_hold=targets_at_hold,
            targets_after_restart=targets_after_restart,
            screen_text="\n".join(event.get("text", "") for event in cli.drain_events()),
        )


def test_robot_side_loads_no_neural_network_library(practice_session):
    assert any("zmq" in path for path in practice_session.mapped_libraries)
    assert not [path for path in practice_session.mapped_libraries if "torch" in path or "onnxruntime" in path]


def test_killed_services_are_reported_and_restarted_while_the_arm_holds(remote_host, practice_session):
    for name in ("policy server", "learner"):
        assert f"The {name} died, and is being restarted" in practice_session.screen_text
    assert practice_session.targets_at_hold == practice_session.targets_after_restart
    ticks = remote_host.robot_workspace.episodes.load(max(practice_session.labels)).ticks
    last_hold_index = max(index for index, tick in enumerate(ticks) if tick.mode == "holding")
    assert "policy" in {tick.motion.source for tick in ticks[last_hold_index:] if tick.motion}


def test_each_episode_is_uploaded_intact_and_trains_once(remote_host, practice_session):
    labels = practice_session.labels
    run_name = practice_session.run.name
    assert len(labels) == 2
    assert not find_lost_episodes(remote_host.robot_workspace, remote_host.host_workspace, run_name, labels)
    assert not count_duplicated_episodes(remote_host.host_workspace, run_name)


def test_label_changed_offline_is_uploaded_by_the_next_sync(remote_host, practice_session):
    workspace = remote_host.robot_workspace
    host_workspace = remote_host.host_workspace
    name = min(practice_session.labels)
    etude(workspace.root, "episodes", "--label", name, "success")
    assert find_lost_episodes(workspace, host_workspace, practice_session.run.name, {name: "success"}) == [name]
    etude(workspace.root, "rollback", "0")
    assert host_workspace.episodes.read_summary(name).outcome == "success"


def test_second_robot_downloads_the_models_and_key_files_are_private(remote_host, practice_session, tmp_path):
    (tmp_path / "rig.toml").write_text(remote_host.robot_workspace.rig_config_path.read_text())
    assert etude(tmp_path, *remote_host.host.pair_arguments)["robot"] != remote_host.pairing.robot
    assert TrainingRun.load(Workspace(tmp_path), "go round").active_version == 2
    for path in (Pairing.get_path(tmp_path), remote_host.host.root / "host-keys.json"):
        assert path.stat().st_mode & 0o777 == 0o600


def test_client_without_the_key_gets_no_reply(remote_host):
    pairing = remote_host.pairing
    unauthorized_clients = []
    for url in map(pairing.host_address.get_url, HOST_SERVICES):
        unauthorized_clients += [Client(url), Client(url, replace(pairing, secret=bytes(range(32))))]
        with contextlib.closing(Client(url, pairing)) as authorized_client:
            assert authorized_client.call(Hello(), Ready, 40)
    for client in unauthorized_clients:
        client.send_request(Hello())
    assert not zmq.select([client.socket for client in unauthorized_clients], [], [], 1)[0]


@pytest.mark.parametrize("endpoint_class", [Server, Client])
def test_non_loopback_socket_requires_keys(endpoint_class):
    # The test holds the port, so that a broken check could reach nothing else.
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(EtudeError, match="needs keys"):
        endpoint_class(f"tcp://0.0.0.0:{listener.getsockname()[1]}")


@pytest.mark.parametrize(
    ("frames", "expected_text"),
    [
        (Codec().encode(1, EpisodeScores(np.zeros(MAX_MESSAGE_BYTES, np.uint8))), "the limit is"),
        ([b"etude/0", b"\1", b""], "one version"),
        ([PROTOCOL, b"\1", b"\xc1"], "Malformed"),
        (Codec().encode(1, FileChunkRequest("host-keys.json", 0)), "not a file that Etude passes"),
        (Codec().encode(1, FileChunkRequest("models/../host-keys.json", 0)), "not a file that Etude passes"),
        (Codec().encode(1, FileChunk("models/a.json", 0, np.zeros(3, np.uint8), "0")), "changed on its way"),
    ],
    ids=["oversize", "version", "malformed", "key_file", "path_traversal", "checksum"],
)
def test_invalid_message_gets_an_error_and_the_host_keeps_serving(remote_host, frames, expected_text):
    pairing = remote_host.pairing
    with contextlib.closing(Client(pairing.host_address.get_url("depot"), pairing)) as client:
        client.socket.send_multipart(frames)
        with pytest.raises(EtudeError, match=expected_text):
            expect_reply(client.receive(20)[1], Acknowledgment)
        assert client.call(Hello(), Ready, 20)
    assert not (remote_host.host.root / "models/a.json").exists()


def test_invalid_pairing_is_rejected_and_changes_nothing(remote_host):
    root = remote_host.robot_workspace.root
    _, host_address, _ = remote_host.host.pair_arguments
    for address, code, expected_text in (("a b", "x", "not HOST"), (host_address, "abc", "whole pairing")):
        with pytest.raises(EtudeError, match=expected_text):
            etude(root, "pair", address, code)
        assert Pairing.load(root) == remote_host.pairing


@pytest.mark.parametrize("size", [0, 5, file_transfer.FILE_CHUNK_BYTES, 2 * file_transfer.FILE_CHUNK_BYTES + 1])
def test_file_transfer_is_atomic_with_duplicated_chunks(tmp_path, size):
    source_root = tmp_path / "source"
    content = np.random.default_rng(0).bytes(size)
    (source_root / "models").mkdir(parents=True)
    (source_root / "models/a.json").write_bytes(content)
    chunks = [
        file_transfer.read_file_chunk(source_root, "models/a.json", offset)
        for offset in range(0, size + 1, file_transfer.FILE_CHUNK_BYTES)
    ]
    for chunk in chunks[:-1] + chunks[-2:-1]:
        file_transfer.write_file_chunk(tmp_path, chunk)
        assert not (tmp_path / "models/a.json").exists()
    file_transfer.write_file_chunk(tmp_path, chunks[-1])
    assert (tmp_path / "models/a.json").read_bytes() == content
