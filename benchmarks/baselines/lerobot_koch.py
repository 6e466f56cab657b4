"""LeRobot's own Koch classes on the emulator. `benchmarks.koch` runs this file with a Python that has LeRobot."""

import json
import sys
import time
from pathlib import Path

from lerobot.robots.koch_follower import KochFollower, KochFollowerConfig
from lerobot.teleoperators.koch_leader import KochLeader, KochLeaderConfig

directory = Path(sys.argv[1])
cycle_count = int(sys.argv[2])
followers = []
leaders = []
for side in ("left", "right"):
    follower = {"port": str(directory / f"{side}_follower"), "id": f"{side}_follower", "calibration_dir": directory}
    leader = {"port": str(directory / f"{side}_leader"), "id": f"{side}_leader", "calibration_dir": directory}
    followers.append(KochFollower(KochFollowerConfig(**follower, disable_torque_on_disconnect=False)))
    leaders.append(KochLeader(KochLeaderConfig(**leader)))
for arm in followers + leaders:
    arm.connect(calibrate=False)
    assert arm.is_calibrated

target = dict(zip(followers[0].action_features, (-5.0, 60.0, 10.0, -40.0, 20.0, 70.0), strict=True))
cycle_times_s = []
for _ in range(cycle_count):
    time.sleep(1 / 30)
    start_time = time.perf_counter()
    for robot, teleoperator in zip(followers, leaders, strict=True):
        robot.get_observation()
        teleoperator.get_action()
        robot.send_action(target)
    cycle_times_s.append(time.perf_counter() - start_time)

values = [arm.get_observation() for arm in followers] + [arm.get_action() for arm in leaders]
max_error = max(abs(values[0][joint] - expected) for joint, expected in target.items())
print(json.dumps({"times": cycle_times_s, "miss": max_error, "values": [list(arm.values()) for arm in values]}))
for arm in followers + leaders:
    arm.disconnect()
