"""The robot process of `etude demo --env`: a Gymnasium environment on the lock-step clock."""

import contextlib

from etude_core.schema import action_box
from etude_core.storage.atomic_io import write_json
from etude_core.transport.service import LaunchConfig, run_service
from etude_robot.control.loop import ControlLoop
from etude_robot.sim.gymnasium_robot.environment import GymnasiumRobot
from etude_robot.sim.gymnasium_robot.loader import load_environment


def main(launch: LaunchConfig) -> None:
    options = launch.robot_options.simulator
    with contextlib.closing(load_environment(options["environment"])) as environment:
        robot = GymnasiumRobot(
            environment,
            has_position_actions=options.get("actions") == "positions",
            requires_expert=options.get("demonstrations") == "expert",
            decision_period_s=launch.robot_options.decision_period_s,
        )
        box_path = launch.workspace.cache_directory / action_box.FILENAME
        write_json(box_path, robot.action_box, action_box.FORMAT_VERSION)
        ControlLoop(robot.make_rig(), launch).run()


run_service(main)
