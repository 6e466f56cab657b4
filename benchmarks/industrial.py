"""The FANUC and Flexiv drivers on their emulators: other clients, timing, stops, the SDK's signatures and learning."""

import itertools
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude_core.schema.episode_records import ModeCommand
from etude_core.storage.workspace import Workspace
from tests.support import flexiv_api_check, industrial_emulators
from tests.support.cli_driver import CliDriver, EmulatorProcess, run_etude, start_emulator
from tests.support.industrial_emulators import (
    get_collision_free_z_range,
    launch_with_random_policy,
    start_teleoperation,
    start_workcell_emulator,
    wait_until_stationary,
)
from tests.support.scripted_operator import record_demonstrations, start_episode

TASK = "press-button"
KILL_SPEED_MM_S = 90.0  # the tool speed at which a process is killed
ATTEMPT_TIMEOUT_S = 4.0
TAKEOVER_DELAY_S = 2.0  # in practice, before the scripted operator takes over
# High speed limits and automatic homing keep a run to minutes.
LEARNING_RIG_SETTINGS = {"cell__fenced": True, "cell__tool_speed_mm_s": 250, "cell__joint_speed_deg_s": 50}


def measure_fanuc_ucl(root: Path, options: Namespace) -> Measurements:
    """Stream to the classic emulator with fanuc-ucl, on the standard ports."""
    with start_emulator(root, industrial_emulators.IMAGE_SIZE_PX, "fanuc", "--dialect", "classic") as rig:
        goal, counters = industrial_emulators.stream_with_fanuc_ucl(duration_s=3)
        status = wait_until_stationary(rig)
    yield "ucl_miss_degrees", np.abs(np.subtract(status["joints"], goal)).max()
    yield "ucl_alarms", len(status["alarms"]) + counters.underruns


def _record_demonstrations(root: Path, rig: EmulatorProcess, kind: str, count: int) -> None:
    def teach_home(operator: CliDriver, rig: EmulatorProcess) -> None:
        start_teleoperation(operator, kind)
        rig.run_motion_command("ready")
        wait_until_stationary(rig)
        operator.press_key("h")

    record_demonstrations(root=root, emulator=rig, task=TASK, episode_count=count, teach_home=teach_home)


def measure_timing(root: Path, options: Namespace) -> Measurements:
    """Run one long episode of random actions at 10 Hz, while `etude train` loads the CPU."""
    with start_workcell_emulator(root / "taught", "fanuc", **LEARNING_RIG_SETTINGS) as rig:
        _record_demonstrations(root / "taught", rig, "fanuc", 2)
    settings = {"rate_hz": 10, "cell__z_mm": get_collision_free_z_range("fanuc"), "fanuc__dialect": options.dialect}
    with (
        CliDriver(root / "taught", "train", "--updates", "10000000") as training,
        start_workcell_emulator(root, "fanuc", **settings) as rig,
    ):
        while not ((stage := training.wait_for_event("stage"))["stage"] == "pretraining" and stage["done"]):
            pass
        with launch_with_random_policy(Workspace(root)) as console:
            rig("timing")
            start_time = time.monotonic()
            _ = psutil.cpu_percent()
            console.start_random_episode(60 * options.minutes)
            console.wait_until(lambda: console.status and console.status.mode == "running")
            console.wait_until(lambda: console.status and console.status.mode != "running", 90 * options.minutes)
            reply_times = rig("timing")
            end_time = time.monotonic()
            status = rig("status")
            yield "cpu_busy_percent", psutil.cpu_percent()
        while (final_stage := training.wait_for_event("stage"))["heard"] < end_time:
            pass
    yield "minutes", (end_time - start_time) / 60
    yield "learner_updates", final_stage["done"] - stage["done"]
    yield "alarms", len(status["alarms"])
    yield "replies", reply_times["replies"]
    for name in ("median", "p999", "worst"):
        yield f"reply_{name}_ms", reply_times[name], 8
    assert console.spec.workcell
    workcell = console.spec.workcell
    yield (
        "nearest_wall_mm",
        min(*np.subtract(status["lowest"], workcell.low), *np.subtract(workcell.high, status["highest"])),
    )
    yield "top_tool_speed_mm_s", status["top_speed"], workcell.tool_speed


def _measure_stop(
    name: str, rig: EmulatorProcess, wait: Callable[[float], object], kill: Callable[[], object]
) -> Measurements:
    while (initial_status := rig("status"))["speed"] < KILL_SPEED_MM_S:
        wait(0.005)
    rig("forget")
    kill()
    kill_time = last_motion_time = time.monotonic()
    while time.monotonic() < last_motion_time + 0.5:
        wait(0.005)
        last_motion_time = time.monotonic() if (stopped_status := rig("status"))["speed"] > 1 else last_motion_time
    wait(2)
    final_status = rig("status")
    yield f"{name}_stop_ms", 1000 * (last_motion_time - kill_time)
    yield f"{name}_stop_mm", math.dist(initial_status["tip"], stopped_status["tip"])
    yield f"{name}_drift_mm", math.dist(stopped_status["tip"], final_status["tip"])
    yield f"{name}_share_of_limits", max(np.divide(final_status["top_rates"], (30, 200, 2000)))
    yield f"{name}_alarms", len(final_status["alarms"])


def measure_stops(root: Path, options: Namespace) -> Measurements:
    """Send SIGKILL to each process during motion, under the default limits."""
    for kind in options.arms:
        with start_workcell_emulator(root / kind, kind, cell__z_mm=get_collision_free_z_range(kind)) as rig:
            with launch_with_random_policy(Workspace(root / kind)) as console:
                console.start_random_episode(60)
                yield from _measure_stop(
                    f"{kind}_policy", rig, console.run_event_loop, console.processes["policy"].kill
                )
            for target in ("console", "robot", "driver"):
                with CliDriver(root / kind, "teleop") as operator:
                    start_teleoperation(operator, kind)
                    rig.run_motion_command("move 0 -120 150")
                    wait_until_stationary(rig)
                    rig("push held 0 1")
                    time.sleep(0.7)
                    processes = [first := psutil.Process(operator.process.pid), *first.children(recursive=True)]
                    pid = processes[("console", "robot", "driver").index(target)].pid
                    yield from _measure_stop(f"{kind}_{target}", rig, time.sleep, lambda: os.kill(pid, signal.SIGKILL))  # noqa: B023
                    rig("push released")


def measure_contact_forces(root: Path, options: Namespace) -> Measurements:
    """Drive the Flexiv's tool straight into the table, at full speed and at a fifth of it."""
    for control, (speed_name, jog_speed) in itertools.product(
        ("position", "impedance", "cartesian"), (("fast", 1), ("slow", 0.28))
    ):
        settings = {"cell__z_mm": [-50, 230], "flexiv__control": control}
        with (
            start_workcell_emulator(directory := root / f"{control}-{speed_name}", "flexiv", **settings) as rig,
            launch_with_random_policy(Workspace(directory)) as console,
        ):
            console.clients.send_message("robot", ModeCommand("teleoperate"))
            rig("task lift-cube")
            rig("push held 0.3 -0.3 -1")
            console.wait_until(lambda: rig("status")["tip"][2] < 50)
            rig(f"push held 0 0 {-jog_speed}")
            console.wait_until(lambda: rig("status")["top_force"])
            console.run_event_loop(1.5)
            status = rig("status")
        yield f"{control}_{speed_name}_peak_n", status["top_force"], 30
        yield f"{control}_{speed_name}_after_n", status["force"], 30


def check_sdk_signatures(root: Path, options: Namespace) -> Measurements:
    """Compare the driver's SDK calls with the signatures in each installed flexivrdk."""
    for python in options.flexiv_python:
        sdk_description = json.loads(subprocess.check_output([python, flexiv_api_check.__file__]))
        calls = industrial_emulators.record_sdk_calls(root / sdk_description["version"], sdk_description["version"][:3])
        yield (
            f"methods_called_{sdk_description['version']}",
            len({(call["owner"], call["method"]) for call, _ in calls}),
        )
        yield (
            f"mismatches_{sdk_description['version']}",
            len(list(flexiv_api_check.find_mismatches(calls, sdk_description))),
        )


def _wait_for_success(rig: EmulatorProcess, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (succeeded := rig("status")["succeeded"]) and time.monotonic() < deadline:
        time.sleep(0.04)
    return succeeded


def _run_attempts(
    root: Path, rig: EmulatorProcess, seeds: range, command: str, with_takeovers: bool = False
) -> Iterator[bool]:
    """Yield whether the policy succeeded without a takeover. The emulator's success check supplies the label."""
    with CliDriver(root, *command.split(), "--episodes", str(len(seeds))) as operator:
        for seed in seeds:
            start_episode(operator, rig, TASK, seed)
            operator.wait_for_event("prompt", "The policy is driving")
            yield (succeeded := _wait_for_success(rig, TAKEOVER_DELAY_S if with_takeovers else ATTEMPT_TIMEOUT_S))
            if with_takeovers and not succeeded:
                operator.press_key("\t")
                rig("demonstrate")
                succeeded = _wait_for_success(rig, ATTEMPT_TIMEOUT_S)
                rig("push released")
            operator.press_key("s" if succeeded else "f")
        operator.wait_for_event("result")


def measure_learning(root: Path, options: Namespace) -> Measurements:
    """Evaluate before and after practice.

    The button's position differs in each episode. Both evaluations use the same held-out positions.
    """
    evaluation_seeds = range(1000, 1000 + options.trials)
    practice_seeds = range(100, 100 + options.episodes)
    for kind in options.arms:
        with start_workcell_emulator(directory := root / kind, kind, **LEARNING_RIG_SETTINGS) as rig:
            _record_demonstrations(directory, rig, kind, options.demonstrations)
            run_etude(directory, "train")
            yield (
                f"{kind}_successes_before",
                sum(_run_attempts(directory, rig, evaluation_seeds, "eval")),
                len(evaluation_seeds),
            )
            unassisted_success_count = sum(
                _run_attempts(directory, rig, practice_seeds, "practice", with_takeovers=not options.unhelped)
            )
            yield f"{kind}_successes_in_practice", unassisted_success_count, len(practice_seeds)
            yield (
                f"{kind}_successes_after",
                sum(_run_attempts(directory, rig, evaluation_seeds, "eval")),
                len(evaluation_seeds),
            )
            yield f"{kind}_alarms", len(rig("status")["alarms"])
        practice = [
            summary for summary in Workspace(directory).episodes.list_summaries() if summary.start.purpose == "practice"
        ]
        yield f"{kind}_practice_s", sum(summary.duration_s for summary in practice)
        for half, had_takeover in enumerate(np.array_split([summary.operator_steps > 0 for summary in practice], 2), 1):
            yield f"{kind}_takeovers_in_half_{half}", had_takeover.sum(), len(had_takeover)


def main() -> None:
    parts = {
        "peer": measure_fanuc_ucl,
        "signatures": check_sdk_signatures,
        "stops": measure_stops,
        "contact": measure_contact_forces,
        "timing": measure_timing,
        "learning": measure_learning,
    }
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--arms", nargs="+", default=("fanuc", "flexiv"), help="of stops and learning")
    parser.add_argument("--dialect", default="fanuc", help="of timing")
    parser.add_argument("--minutes", type=float, default=10, help="of timing")
    parser.add_argument("--flexiv-python", nargs="+", default=["python"], help="Pythons with flexivrdk 1.7 or 1.9")
    parser.add_argument("--demonstrations", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=50, help="of practice")
    parser.add_argument("--unhelped", action="store_true", help="practise with no takeovers")
    parser.add_argument("--trials", type=int, default=20, help="of each evaluation")
    parser.add_argument("--keep", type=Path, help="a new directory to leave the workspaces in")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            for measurement in parts[name](options.keep / name if options.keep else Path(directory), options):
                print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
