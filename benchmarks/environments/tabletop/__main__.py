"""The table of objects as a robot process."""

from etude_core.transport.service import LaunchConfig, run_service
from etude_robot.control.loop import ControlLoop
from etude_robot.sim.headless_rendering import use_headless_rendering


def main(launch: LaunchConfig) -> None:
    with use_headless_rendering():
        from benchmarks.environments.tabletop.environment import open_rig

        rig = open_rig()
    ControlLoop(rig, launch).run()


run_service(main)
