"""The records of an episode, from its start command to its summary.

They are stored in journals: tags, encoded field names, literals and the order of fields must not change.
"""

from typing import Literal

from msgspec import Struct, field

from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import Name, PositiveInt, RobotSpec, Vector

ControlMode = Literal["idle", "resetting", "running", "operator", "holding", "awaiting_label", "fault"]
# A `reset` episode restores the scene, and is never trained on.
EpisodePurpose = Literal["demonstration", "practice", "evaluation", "reset"]
Outcome = Literal["success", "failure", "discarded", "unlabelled"]
SceneEnding = Literal["time_limit", "terminated"]  # a Gymnasium environment's truncation and termination
TerminationReason = Literal["success", "time_limit", "terminated", "label", "quit", "fault"]
ActionSource = Literal["policy", "operator", "reset", "rest"]
Disturbance = Literal["light", "camera_shift", "frozen_camera", "object_moved"]


class SceneSeed(Struct, frozen=True):
    """How a simulator sets up an episode. Neither the policy nor the reward model receives it."""

    task: str
    seed: int
    random_actions: bool = field(default=False, name="aimless")  # replace the scripted demonstrator's actions
    target_offset_m: float = field(default=0.0, name="miss")  # an error in the scripted demonstrator's targets
    record_every_tick: bool = False  # render frames after every action, and not only at decisions
    disturbance: Disturbance | None = None


class ResetCommand(Struct, frozen=True, tag="Reset"):
    """Move the arm slowly to `pose`, and set up the scene if it is simulated. Answered when that is done."""

    scene_seed: SceneSeed | None = field(default=None, name="layout")
    pose: Vector | None = None
    # Not requested by the operator. It is rejected after a hold or a fault, and in a workcell with no fence.
    automatic: bool = False


class StartCommand(Struct, frozen=True, tag="Start"):
    """Run one episode. Answered with its `EpisodeSummary` once it is stored."""

    instruction: Instruction
    purpose: EpisodePurpose
    series: Name  # groups episodes, such as the practice episodes of one run
    max_steps: PositiveInt
    seed: int = 0  # of the exploration noise
    automatic: bool = False  # as in `ResetCommand`


class LabelCommand(Struct, frozen=True, tag="Label"):
    """End the episode with `outcome`."""

    outcome: Literal["success", "failure", "discarded"]
    is_auto_labeled: bool = field(default=False, name="detected")  # by the success detector, not by the operator


class ModeCommand(Struct, frozen=True, tag="Switch"):
    """Change the control mode.

    `resume` also leaves a fault whose cause is gone, and `clear` resets one that the arm's own controller latched.
    Neither moves an arm that has a fault. `teleoperate` records nothing and is answered when it ends.
    """

    action: Literal["hold", "resume", "clear", "take_over", "hand_back", "teleoperate", "stop"]


Command = ResetCommand | StartCommand | LabelCommand | ModeCommand


class ScheduledChunk(Struct, frozen=True):
    """An action chunk of the policy, with one action for each step from `first_step`."""

    generation: int
    first_step: int
    actions: tuple[Vector, ...]
    policy_version: int


class ControllerInputs(Struct, frozen=True, omit_defaults=True):
    """Every input of one controller tick."""

    time: float  # s, on the robot's clock
    state: Vector
    state_time: float  # s, when the state was measured
    command: Command | None = None
    scheduled_chunks: tuple[ScheduledChunk, ...] = field(default=(), name="plans")
    # An action, or in a workcell the tool's velocity as fractions of its speed limits.
    operator_action: Vector | None = field(default=None, name="operator")
    succeeded: bool | None = None  # a simulator's label; None where only the operator can label
    fault: str | None = None
    console_alive: bool = field(default=True, name="attended")  # whether the console can receive the operator's keys
    scene_ending: SceneEnding | None = None  # why a simulator allows no further step


class MotionRecord(Struct, frozen=True, omit_defaults=True):
    source: ActionSource
    proposed_action: Vector = field(name="proposed")
    sent_action: Vector = field(name="sent")  # after the safety filter
    joints: Vector = ()  # in a workcell, the joint angles that execute `sent_action`


class EpisodeHeader(Struct, frozen=True, tag="Begin"):
    """A journal's first record."""

    episode: Name
    robot: Name
    spec: RobotSpec
    generation: int  # the controller's, before the episode
    scene_seed: SceneSeed | None = field(name="layout")
    start_time: float = field(name="started")  # Unix time, in s


class Tick(Struct, frozen=True, tag="Tick", omit_defaults=True):
    inputs: ControllerInputs
    mode: ControlMode  # after the tick
    step: int  # the number of actions sent before this tick
    motion: MotionRecord | None = None
    observed: bool = False  # whether this tick has a decision or the episode's final observation
    frame_times: dict[str, float] = {}  # s, at capture; each camera named here gained one video frame
    # The state at the frames' time, if it differs from `inputs.state`.
    aligned_state: Vector | None = field(default=None, name="aligned")
    lateness_s: float = field(default=0.0, name="late")  # behind schedule

    @property
    def observed_state(self) -> Vector:
        return self.aligned_state or self.inputs.state


class EpisodeSummary(Struct, frozen=True, tag="Summary"):
    """A journal's last record. An episode without one is incomplete."""

    episode: Name
    start: StartCommand
    scene_seed: SceneSeed | None = field(name="layout")
    outcome: Outcome
    termination_reason: TerminationReason = field(name="ending")
    step_count: int = field(name="steps")
    duration_s: float = field(name="seconds")  # of motion
    operator_steps: int
    is_auto_labeled: bool = field(default=False, name="detected")  # as in `LabelCommand`
    # The instruction with image crops in place of its object phrases; it has no images if none was detected.
    image_instruction: Instruction | None = field(default=None, name="pictured")
    is_reinstructed: bool = field(default=False, name="reinstructed")  # assigned to another task than the recorded one

    @property
    def instructions(self) -> list[Instruction]:
        """The instructions that the episode is trained with."""
        if self.image_instruction and self.image_instruction.images:
            return [self.start.instruction, self.image_instruction]
        return [self.start.instruction]

    @property
    def is_labeled(self) -> bool:
        """Whether the episode is trained on and counts toward a success rate."""
        return self.outcome in ("success", "failure")
