"""The entry point of the robot process for the rig that the workspace's `rig.toml` describes."""

from etude_core.transport.service import LaunchConfig, run_service
from etude_robot.control.loop import ControlLoop
from etude_robot.factory import open_rig


def main(launch: LaunchConfig) -> None:
    """Connect the devices and run the control loop until SIGTERM."""
    with open_rig(launch.workspace, launch.robot_options) as rig:
        ControlLoop(rig, launch).run()


run_service(main)
