"""The state of the episode runner's state machine, as immutable data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from etude.ui.keyboard import KeyPress
from etude_core.schema.episode_records import ControlMode


class Phase(Enum):
    """What the console is waiting for.

    One episode is AWAITING_START, HOMING, AWAITING_START, RUNNING and FINALIZING, with IDLE between them. An automatic
    homing or start skips its AWAITING_START. PARKING and AWAITING_PARK end the session.
    """

    IDLE = auto()  # no motion is requested, and the start key is not expected
    AWAITING_START = auto()  # the start key
    TELEOPERATING = auto()  # the end of unrecorded teleoperation
    HOMING = auto()  # the arm's arrival at the home pose
    RESETTING_SCENE = auto()  # the end of an episode whose purpose is `reset`
    RUNNING = auto()  # the episode's label
    FINALIZING = auto()  # the summary of a labeled episode
    STOPPING = auto()  # the summary of an episode that the quit key ended
    AWAITING_PARK = auto()  # the start key, before parking
    PARKING = auto()  # the arm's arrival at the park pose


AWAITING_KEY_PHASES = (Phase.AWAITING_START, Phase.AWAITING_PARK)
EPISODE_PHASES = (Phase.RUNNING, Phase.FINALIZING)
AWAITING_SUMMARY_PHASES = (Phase.FINALIZING, Phase.STOPPING)
PARKING_PHASES = (Phase.AWAITING_PARK, Phase.PARKING)


@dataclass(frozen=True)
class RunnerInputs:
    """What a key's effect depends on outside the state machine, sampled when the key is pressed."""

    enabled_keys: Mapping[str, str] = field(default_factory=dict)  # the key's name, by action
    robot_mode: ControlMode = "idle"
    is_fault_clearable: bool = False
    is_policy_resyncing: bool = False
    has_episodes: bool = False
    is_last_episode_auto_labeled: bool = False
    supports_keyboard_jog: bool = False
    is_simulated: bool = False


@dataclass(frozen=True)
class RunnerState:
    """The phase, and what persists across phases."""

    phase: Phase = Phase.IDLE
    auto_motion_allowed: bool = True  # False from a global hotkey until the next start key
    is_label_undone: bool = False  # the last episode's, so that the next label key relabels it
    deferred_presses: tuple[KeyPress, ...] = ()  # for the episode whose summary has not arrived
    inputs: RunnerInputs = field(default_factory=RunnerInputs)
