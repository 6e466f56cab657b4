"""Practice on the Koch emulator and a host, while processes, links, disks and devices fail at random.

The outcome is checked from the emulator's side and from the stored data. It exits with 1 if any check fails.
"""

import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.common.fault_injection import FAULT_INJECTORS
from benchmarks.common.guard_patches import GUARD_PATCHES, install_patches
from benchmarks.common.remote_host_setup import RemoteHostSetup, start_remote_host_setup
from benchmarks.common.reporting import make_argument_parser, print_measurement
from benchmarks.hosts import count_speed_limit_violations
from etude.training.runs import TrainingRun
from etude_core.schema.episode_records import Outcome
from etude_core.storage.workspace import Workspace
from tests.support.cli_driver import CliDriver, is_workspace_unlocked, wait_until
from tests.support.episode_audit import (
    count_decisions,
    count_duplicated_episodes,
    find_lost_episodes,
    read_checkpoint_state,
)
from tests.support.scripted_operator import ScriptedOperator

# The largest allowed goal change per joint and command: four ticks at the speed limit, as a bus may skip ticks.
MAX_GOAL_STEP_DEG = (16,) * 5 + (27,)
STATIONARY_TOLERANCE_DEG = 3.0
STOPPED_PROMPT_PREFIXES = ("HELD", "FAULT", "Press")


class _FaultCampaign:
    def __init__(self, setup: RemoteHostSetup, seed: int) -> None:
        self._setup = setup
        self._rng = random.Random(seed)
        self.injection_counts: Counter[str] = Counter()
        self.labels: dict[str, Outcome] = {}
        self.uncommanded_move_count = 0  # moves while the arm waited for Enter
        self.launch_count = 0  # runs of `etude practice`
        self.detection_delays_s: list[float] = []  # from killing a process to the console's message

    def _read_follower_angles(self) -> np.ndarray:
        status = self._setup.rig("status")
        return np.array([status[arm]["angles"] for arm in ("left_follower", "right_follower")])

    def _label_episode(self, scripted_operator: ScriptedOperator) -> None:
        name = max(directory.name for directory in self._setup.robot_workspace.episodes.root.iterdir())
        outcome: Outcome = "success" if self._rng.random() < 0.3 else "failure"
        if scripted_operator.label_episode(outcome[0]):
            self.labels[name] = outcome

    def _inject_fault(self, scripted_operator: ScriptedOperator) -> None:
        """Inject one random fault, either during an episode or just after its label."""
        rng = self._rng
        time.sleep(rng.uniform(0.3, 1.2))
        if rng.random() < 0.3:
            self._label_episode(scripted_operator)
            time.sleep(rng.uniform(0, 0.5))
        name = rng.choice(list(FAULT_INJECTORS))
        print(f"{self.injection_counts.total() + 1}: {name}", file=sys.stderr)
        event_count = len(scripted_operator.operator.drain_events())
        with contextlib.contextmanager(FAULT_INJECTORS[name])(self._setup, scripted_operator, rng):
            start_time = time.monotonic()
            time.sleep(rng.uniform(1, 2.5))
            is_stopped = (
                scripted_operator.current_prompt.startswith(STOPPED_PROMPT_PREFIXES) and name != "pause console"
            )
            if is_stopped := is_stopped or name in ("kill console", "kill etude_robot"):
                time.sleep(0.3)
                initial_angles = self._read_follower_angles()
        self.injection_counts[name] += 1
        time.sleep(0.7)
        self.uncommanded_move_count += bool(
            is_stopped and abs(self._read_follower_angles() - initial_angles).max() > STATIONARY_TOLERANCE_DEG
        )
        if name.startswith("kill") and name != "kill console":
            expected_text = "does not answer" if name == "kill host" else "died"
            self.detection_delays_s.append(
                scripted_operator.wait_for_text(expected_text, start_index=event_count) - start_time
            )

    def run(self, fault_count: int) -> None:
        while self.injection_counts.total() < fault_count:
            self.launch_count += 1
            wait_until(lambda: is_workspace_unlocked(self._setup.robot_workspace.root))
            with (
                CliDriver(self._setup.robot_workspace.root, "practice") as operator,
                contextlib.suppress(ChildProcessError),
            ):
                scripted_operator = ScriptedOperator(operator, self._label_episode)
                while self.injection_counts.total() < fault_count:
                    scripted_operator.advance_to_policy_control()
                    self._inject_fault(scripted_operator)
                    if scripted_operator.current_prompt == "The policy is driving" or self._rng.random() < 0.5:
                        self._label_episode(scripted_operator)


def run_fault_campaign(setup: RemoteHostSetup, seed: int, fault_count: int) -> dict[str, float]:
    """Run practice until `fault_count` faults have been injected, and return the measurements by row name."""
    campaign = _FaultCampaign(setup, seed)
    robot = setup.robot_workspace
    host = Workspace(setup.host.root)
    campaign.run(fault_count)
    wait_until(lambda: is_workspace_unlocked(robot.root))
    run = TrainingRun.load(robot, None).name
    with (
        CliDriver(robot.root, "practice"),
        contextlib.suppress(TimeoutError),
    ):  # lets the learner train on the remaining episodes
        stored = {summary.episode for summary in robot.episodes.list_summaries() if summary.episode in campaign.labels}
        expected_episodes = {name for name in stored if count_decisions(robot, name)}
        wait_until(lambda: expected_episodes <= set(read_checkpoint_state(host, run).episodes), 180)
    goal_jump_count = sum(degrees > MAX_GOAL_STEP_DEG[joint] for joint, degrees in setup.rig("leaps")["leaps"])
    violation_count = sum(
        count_speed_limit_violations(robot.episodes.load(summary.episode))
        for summary in robot.episodes.list_summaries()
    )
    return {
        "faults_injected": campaign.injection_counts.total(),
        "episodes_labelled": len(campaign.labels),
        "episodes_lost": len(find_lost_episodes(robot, host, run, campaign.labels)),
        "episodes_duplicated": count_duplicated_episodes(host, run),
        "unsafe_commands": goal_jump_count + violation_count + campaign.uncommanded_move_count,
        "unexpected_exits": max(0, campaign.launch_count - 1 - campaign.injection_counts["kill console"]),
        "death_named_worst_s": max(campaign.detection_delays_s, default=0),
    }


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--without", choices=GUARD_PATCHES, nargs="+", default=[], help="disable these guards")
    parser.add_argument("--only", choices=FAULT_INJECTORS, nargs="+", metavar="FAULT", help="such as 'kill host'")
    options = parser.parse_args()
    for name in set(FAULT_INJECTORS).difference(options.only or FAULT_INJECTORS):
        del FAULT_INJECTORS[name]
    with start_remote_host_setup((160, 120)) as setup, tempfile.TemporaryDirectory() as patch_directory:
        if options.without:
            install_patches(options.without, Path(patch_directory))
            setup.host.restart()
        measurements = run_fault_campaign(setup, options.seed, options.faults)
    for name, value in measurements.items():
        print_measurement(options.json, name, value)
    sys.exit(any(measurements[name] for name in ("episodes_lost", "episodes_duplicated", "unsafe_commands")))


if __name__ == "__main__":
    main()
