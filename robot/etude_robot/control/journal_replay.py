"""Runs a journal's inputs through a new controller, to test the controller or to analyze a fault."""

from etude_core.schema.episode_records import MotionRecord
from etude_core.storage.episode_store import Episode
from etude_robot.control.controller import Controller


def replay_journal(episode: Episode) -> list[MotionRecord | None]:
    """Return the motion that the controller commands at each tick of `episode`, or None for a tick without one."""
    controller = Controller(episode.header.spec, episode.header.generation)
    return [controller.run_tick(tick.inputs).motion for tick in episode.ticks]
