"""Fault injectors. Each is a generator that injects its fault, yields, and then repairs it."""

import contextlib
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common.remote_host_setup import RemoteHostSetup
from tests.support.scripted_operator import ScriptedOperator

FaultInjector = Callable[[RemoteHostSetup, ScriptedOperator, random.Random], Iterator[None]]
SERVER_MODULES = ("etude_policy", "etude_reward", "etude_learner")


def _find_processes(name: str, setup: RemoteHostSetup, scripted_operator: ScriptedOperator) -> list[psutil.Process]:
    """Return the processes of `name`. The list is empty while the service awaits its restart."""
    parents = {"host": setup.host.process.pid, "console": scripted_operator.operator.process.pid}
    if name in parents:
        return [psutil.Process(parents[name])]
    children = psutil.Process(parents["host" if name in SERVER_MODULES else "console"]).children()
    return [child for child in children if name in child.as_dict(["cmdline"], ad_value=[])["cmdline"]]


def _kill_process(
    name: str, setup: RemoteHostSetup, scripted_operator: ScriptedOperator, rng: random.Random
) -> Iterator[None]:
    deadline = time.monotonic() + 40
    while not (processes := _find_processes(name, setup, scripted_operator)) and time.monotonic() < deadline:
        time.sleep(0.1)
    processes[0].kill()
    yield
    if name == "host":
        setup.host.restart()


def _pause_process(
    name: str, setup: RemoteHostSetup, scripted_operator: ScriptedOperator, rng: random.Random
) -> Iterator[None]:
    for process in (processes := _find_processes(name, setup, scripted_operator)):
        process.send_signal(signal.SIGSTOP)
    yield
    for process in processes:
        process.send_signal(signal.SIGCONT)


def _degrade_network(
    max_delay_s: float,
    loss_probability: float,
    setup: RemoteHostSetup,
    scripted_operator: ScriptedOperator,
    rng: random.Random,
) -> Iterator[None]:
    setup.network.round_trip_delay_s = max_delay_s * rng.uniform(0.3, 1)
    setup.network.loss_probability = loss_probability
    yield
    if loss_probability == 1 and rng.random() < 0.25:
        time.sleep(10)  # until the connections time out
    setup.network.round_trip_delay_s = setup.network.loss_probability = 0


def _fill_disk(
    side: str, setup: RemoteHostSetup, scripted_operator: ScriptedOperator, rng: random.Random
) -> Iterator[None]:
    filler_path = Path(setup.host.root if side == "host" else setup.robot_workspace.root, "ballast")
    with filler_path.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler_path).free - 2**24)
        file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(2**12))
    yield
    filler_path.unlink()


def _inject_device_fault(
    fault_command: str,
    repair_command: str,
    names: list[str],
    setup: RemoteHostSetup,
    _: ScriptedOperator,
    rng: random.Random,
) -> Iterator[None]:
    setup.rig(f"{fault_command} {(name := rng.choice(names))}")
    yield
    setup.rig(f"{repair_command} {name}")


def _take_over_from_offset_pose(
    setup: RemoteHostSetup, scripted_operator: ScriptedOperator, rng: random.Random
) -> Iterator[None]:
    """Take over with the leader 60 degrees from its follower."""
    pose = np.add(setup.rig("status")["right_follower"]["angles"], [-60, 0, 0, 0, 0, 0])
    for _ in range(2):  # the first command moves the leader, and the second holds it there
        setup.rig(f"move right_leader 0.4 {' '.join(map(str, pose))}")
    time.sleep(0.5)
    scripted_operator.operator.press_key("\t")
    yield
    scripted_operator.operator.press_key("\t")


_PROCESS_NAMES = (*SERVER_MODULES, "etude_robot", "console", "host")
FAULT_INJECTORS: dict[str, FaultInjector] = {
    **{f"kill {name}": partial(_kill_process, name) for name in _PROCESS_NAMES},
    **{f"pause {name}": partial(_pause_process, name) for name in _PROCESS_NAMES},
    "cut the link": partial(_degrade_network, 0, 1),
    "delay the link": partial(_degrade_network, 1, 0.02),
    **{f"fill the {side}'s disk": partial(_fill_disk, side) for side in ("robot", "host")},
    "unplug a follower": partial(_inject_device_fault, "unplug", "plug", ["left_follower", "right_follower"]),
    "unplug a leader": partial(_inject_device_fault, "unplug", "plug", ["left_leader", "right_leader"]),
    "freeze a camera": partial(_inject_device_fault, "freeze", "thaw", ["top", "side"]),
    "take over from afar": _take_over_from_offset_pose,
}
