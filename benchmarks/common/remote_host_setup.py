"""A Koch emulator's workspace, paired with a host over an emulated network and trained there."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.network_emulation import (
    REMOTE_ADDRESS,
    EmulatedNetwork,
    enter_namespaces,
    start_emulated_network,
)
from etude.services.event_loop import DEFAULT_ENCODER
from etude_core.storage.workspace import Workspace
from tests.support.cli_driver import EmulatorProcess, HostProcess, run_etude, start_emulator
from tests.support.scripted_operator import record_demonstrations, teach_koch_home

TASK = "press-red"
DISK_BYTES = 1_400_000_000  # of each side; Etude needs 1 GB free to start


@dataclass
class RemoteHostSetup:
    """The robot's side, the host's side and the network between them."""

    robot_workspace: Workspace
    rig: EmulatorProcess
    network: EmulatedNetwork
    host: HostProcess


@contextlib.contextmanager
def _mount_small_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "small", directory], check=True)
        try:
            yield Path(directory)
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


@contextlib.contextmanager
def start_remote_host_setup(image_size: tuple[int, int]) -> Iterator[RemoteHostSetup]:
    """Enter new namespaces, start both sides, record three demonstrations and pretrain on the host."""
    DEFAULT_ENCODER.download_weights(Path(tempfile.gettempdir()))
    enter_namespaces()
    with (
        _mount_small_disk() as robot_root,
        _mount_small_disk() as host_root,
        start_emulated_network() as network,
        start_emulator(robot_root, image_size) as rig,
    ):
        host = HostProcess(host_root, REMOTE_ADDRESS, command_prefix=network.remote_command_prefix)
        with contextlib.closing(host):
            record_demonstrations(root=robot_root, emulator=rig, task=TASK, episode_count=3, teach_home=teach_koch_home)
            run_etude(robot_root, *host.pair_arguments)
            run_etude(robot_root, "train", "--updates", "400")
            yield RemoteHostSetup(Workspace(robot_root), rig, network, host)
