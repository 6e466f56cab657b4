"""Builds the safety filters that are specific to a kind of arm.

They depend on the `RobotSpec` alone, which every journal stores, so a journal replays without its rig.
"""

from etude_core.schema.robot_spec import RobotSpec
from etude_robot.control.koch_safety_filter import KochSafetyFilter
from etude_robot.control.workcell_safety_filter import WorkcellSafetyFilter


def make_clearance_filter(spec: RobotSpec) -> KochSafetyFilter | None:
    """Return the filter for `spec.clearance`, or None for a robot without one."""
    return KochSafetyFilter(spec.clearance) if spec.clearance else None


def make_workcell_filter(spec: RobotSpec) -> WorkcellSafetyFilter | None:
    """Return the filter for `spec.workcell`, or None for a robot without one."""
    return WorkcellSafetyFilter(spec, spec.workcell) if spec.workcell else None
