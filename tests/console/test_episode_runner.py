"""The order of the runner's robot commands and the operator's keys, against a fake event loop with no clock."""

from collections import deque
from types import SimpleNamespace

import pytest

from etude.services.event_loop import EventLoop
from etude.session.episode_runner import EpisodeRunner
from etude.session.parking import PARKED_MESSAGE, TORQUE_ON_WARNING, park_arm
from etude.ui.keyboard import Keyboard, KeyPress
from etude.ui.state import UiState
from etude_core.config.rig_config import RigConfig
from etude_core.errors import QuitRequested
from etude_core.schema.episode_records import EpisodeSummary, LabelCommand, ModeCommand, ResetCommand, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.transport.messages import Acknowledgment, DisableTorque, ErrorReply

REQUEST = StartCommand(Instruction.parse("push"), "practice", "practice", 10)
FIRST_EPISODE_TRACE = ["go", "manual move", "go", "manual practice"]


class FakeClients:
    """Presses the next of `keys` on each tick, and appends keys and motion commands to `trace`."""

    def __init__(self, keys, rejects_automatic_motion):
        self.trace = []
        self.has_robot_exited = False
        self.runner = None
        self._keys = deque(keys.split())
        self._rejects_automatic_motion = rejects_automatic_motion
        self._has_arrived = False
        self._open_episode = None

    def is_resyncing(self, role):
        return False

    def process_events(self, duration_s):
        pass

    def wait_until(self, condition):
        while not condition():
            key = self._keys.popleft()
            self.trace.append(key)
            action, _, source = key.partition("@")
            self.runner.state_machine.handle_key(KeyPress(action, source or "terminal"))

    def wait_for_reply(self, role, message):
        if isinstance(message, ResetCommand):
            self._has_arrived = not (message.automatic and self._rejects_automatic_motion)
            if self._has_arrived:
                self.trace.append("automatic move" if message.automatic else "manual move")
        if isinstance(message, ResetCommand | DisableTorque) and not self._has_arrived:
            return ErrorReply("rejected")
        return Acknowledgment()

    def send_request(self, role, message, on_reply=None):
        if isinstance(message, StartCommand):
            self.trace.append(f"{'automatic' if message.automatic else 'manual'} {message.purpose}")
            self._open_episode = (message, on_reply)
        elif isinstance(message, LabelCommand) or message == ModeCommand("stop"):
            request, on_summary = self._open_episode
            outcome = getattr(message, "outcome", "unlabelled")
            on_summary(EpisodeSummary(f"episode{len(self.trace)}", request, None, outcome, "label", 1, 0.1, 0))

    send_message = send_request


class FakeEventLoop:
    set_key_hints = EventLoop.set_key_hints

    def __init__(self, clients):
        self.clients = clients
        self.ui_state = UiState()
        self.keyboard = Keyboard({})
        self.robot_spec = SimpleNamespace(allows_auto_start=True, action_space=SimpleNamespace(names=("x",)))
        self.workspace = SimpleNamespace(calibration_store=SimpleNamespace(read_pose=lambda name, axes: (0.0,)))


class InstantReset:
    def reset_scene(self, last_episode, run_reset_episode):
        return True

    def on_reset_confirmed(self):
        pass


def make_session(keys, rejects_automatic_motion=False, reset_strategy=None):
    clients = FakeClients(keys, rejects_automatic_motion)
    event_loop = FakeEventLoop(clients)
    episodes = []
    clients.runner = EpisodeRunner(event_loop, RigConfig("koch"), episodes, reset_strategy=reset_strategy)
    return SimpleNamespace(event_loop=event_loop, runner=clients.runner, episodes=episodes, trace=clients.trace)


@pytest.mark.parametrize(
    ("keys", "options", "expected_trace"),
    [
        ("success go", {}, ["success", "automatic move", "go", "manual practice"]),
        ("success", {"reset_strategy": InstantReset()}, ["success", "automatic move", "automatic practice"]),
        (
            "success@global go@global go go",
            {"reset_strategy": InstantReset()},
            ["success@global", "go@global", *FIRST_EPISODE_TRACE],
        ),
        (
            "success go go",
            {"reset_strategy": InstantReset(), "rejects_automatic_motion": True},
            ["success", *FIRST_EPISODE_TRACE],
        ),
    ],
)
def test_second_episode_starts_without_a_key_only_after_an_automatic_reset(keys, options, expected_trace):
    session = make_session(f"go go {keys} quit", **options)
    with pytest.raises(QuitRequested):
        session.runner.run_episodes([REQUEST] * 3)
    assert session.trace == [*FIRST_EPISODE_TRACE, *expected_trace, "quit"]
    assert [episode.outcome for episode in session.episodes] == ["success", "unlabelled"]


@pytest.mark.parametrize(
    ("keys", "rejects_automatic_motion", "expected_trace", "expected_status"),
    [
        ("quit", False, ["quit", "automatic move"], PARKED_MESSAGE),
        ("quit go", True, ["quit", "go", "manual move"], PARKED_MESSAGE),
        ("quit@global go", False, ["quit@global", "go", "manual move"], PARKED_MESSAGE),
        ("quit quit", True, ["quit", "quit"], TORQUE_ON_WARNING),
    ],
)
def test_parking_needs_the_start_key_unless_automatic_motion_is_allowed(
    keys, rejects_automatic_motion, expected_trace, expected_status
):
    session = make_session(keys, rejects_automatic_motion)
    with pytest.raises(QuitRequested):
        session.runner.run_episodes([REQUEST])
    assert park_arm(session.event_loop, session.runner.state_machine) == expected_status
    assert session.trace == expected_trace
