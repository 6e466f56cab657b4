"""Moves the arm to its park pose and disables its torque at the end of a session."""

import contextlib

from etude.services.event_loop import EventLoop
from etude.session.runner_state import Phase
from etude.session.state_machine import RunnerStateMachine
from etude_core.errors import QuitRequested
from etude_core.schema.episode_records import ModeCommand, ResetCommand
from etude_core.transport.messages import Acknowledgment, DisableTorque

PARKED_MESSAGE = "The arm is parked and its torque is off."
TORQUE_ON_WARNING = "The arm is holding where it is; support it before you cut its power."
PARK_SETTLE_TIME_S = 0.3  # for a parked arm to come to rest


def park_arm(event_loop: EventLoop, state_machine: RunnerStateMachine) -> str:
    """Park the arm and disable its torque, if that is safe. Return a sentence that describes the arm's final state.

    The first attempt is automatic, so the robot rejects it after a hold or a fault. Each later one needs the start key.
    """
    clients = event_loop.clients
    event_loop.set_key_hints(go="park", hold="hold", quit="leave the arm holding")
    park_pose = event_loop.workspace.calibration_store.read_pose("park", event_loop.robot_spec.action_space.names)
    with contextlib.suppress(QuitRequested), state_machine.enter_phase(Phase.PARKING):
        clients.wait_for_reply("robot", ModeCommand("stop"))
        automatic = state_machine.state.auto_motion_allowed
        while park_pose:
            if not automatic:
                state_machine.wait_for_motion_permission("park the arm")
                clients.wait_for_reply("robot", ModeCommand("resume"))
            event_loop.ui_state.prompt = "Parking"
            clients.wait_for_reply("robot", ResetCommand(pose=park_pose, automatic=automatic))
            clients.process_events(PARK_SETTLE_TIME_S)
            if isinstance(clients.wait_for_reply("robot", DisableTorque()), Acknowledgment):
                return PARKED_MESSAGE
            automatic = False
    return TORQUE_ON_WARNING
