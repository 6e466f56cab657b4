"""The robot's state machine. A tick depends only on its inputs and performs no I/O, so a journal replays exactly."""

from dataclasses import dataclass

import numpy as np

from etude_core.schema.episode_records import (
    ActionSource,
    Command,
    ControllerInputs,
    ControlMode,
    LabelCommand,
    ModeCommand,
    MotionRecord,
    Outcome,
    ResetCommand,
    StartCommand,
    TerminationReason,
)
from etude_core.schema.robot_spec import RobotSpec, Vector
from etude_robot.control import safety_filter
from etude_robot.control.safety_filter_factory import make_workcell_filter
from etude_robot.interfaces import Setpoint

ACTION_TIMEOUT_S = 0.5  # without an action from the policy, after which the arm holds
LOCALIZATION_TIMEOUT_S = 3.0  # replaces it before the first action, if the instruction's images must be localized
REDUCED_SPEED_SCALE = 0.3  # of the speed limit, in a reset and until a joint has reached its leader
RESET_SETTLE_TIMEOUT_S = 2.0  # for an industrial arm to reach the last setpoint of a reset

_MOVING_MODES: tuple[ControlMode, ...] = ("running", "operator")


@dataclass(frozen=True)
class ObservationRequest:
    """A request to capture an observation. If `first_step` is set, the policy plans a chunk from that step."""

    generation: int
    pose: Vector  # predicted for `first_step`
    first_step: int | None


@dataclass(frozen=True)
class ControllerOutputs:
    step: int  # the number of actions sent in this episode before this tick
    motion: MotionRecord | None
    observation_request: ObservationRequest | None
    termination: tuple[Outcome, TerminationReason] | None
    rejection_reason: str | None  # of this tick's command
    state_changed: bool  # whether the tick changed anything that a later one depends on


def _describe_command(command: Command) -> str:
    match command:
        case ModeCommand(action):
            return action
        case LabelCommand():
            return "label"
        case ResetCommand():
            return "reset"
        case StartCommand():
            return "start"


class Controller:
    def __init__(self, spec: RobotSpec, generation: int = 0) -> None:
        self.spec = spec
        self.mode: ControlMode = "idle"
        self.stop_reason = ""  # why the arm stopped
        self.generation = generation  # incremented at each mode change; chunks of an earlier one are dropped
        self.episode: StartCommand | None = None
        self.auto_motion_allowed = False  # whether the operator has started a motion, with no hold or fault since
        self._workcell_filter = make_workcell_filter(spec)
        self._reset_pose: Vector = ()
        self._speed_scale = np.ones(len(spec.action_space.names))
        self._step = 0
        self._next_decision_step = 0
        self._missed_action_count = 0  # consecutive ticks with no action from the policy
        self._actions_by_step: dict[int, Vector] = {}
        self._previous_action = np.zeros(len(spec.action_space.names))
        self._previous_joints = np.zeros(0)  # in a workcell, the joint angles that execute the previous action
        self._stationary_tick_count = 0  # consecutive ticks in which a reset has sent the same action
        self._is_clearing_fault = False
        self._previous_tick_time = 0.0
        self._mode_before_hold: ControlMode = "running"
        self._termination_reason: TerminationReason = "label"  # applies when the episode is labeled
        self._termination: tuple[Outcome, TerminationReason] | None = None  # of this tick

    def run_tick(self, inputs: ControllerInputs) -> ControllerOutputs:
        """Advance one tick. Faults, the command and the episode's end are all handled before any action is sent."""
        initial_mode = self.mode
        was_episode_moving = self._is_episode_moving
        self._termination = None
        state = np.array(inputs.state)
        fault = self._handle_faults(inputs, state)
        rejection_reason = self._handle_command(inputs.command, inputs, fault) if inputs.command else None
        if self._is_episode_moving:
            was_episode_moving = True
            self._check_termination(inputs)
        tick_interval_s = inputs.time - self._previous_tick_time
        if self.mode == initial_mode and tick_interval_s > safety_filter.MAX_STATE_AGE_S:
            self._hold_arm(f"The control loop stalled for {tick_interval_s:.2f} s.")
        if not inputs.console_alive:
            self._hold_arm("The console stopped answering.")
        self._previous_tick_time = inputs.time
        self._enqueue_chunks(inputs)

        step = self._step
        request = self._request_observation(state) if self._is_episode_moving else None
        # With no latency, the chunk starts at this very step: the lock-step clock delivers it on the next tick.
        is_awaiting_chunk = request is not None and request.first_step == step
        motion = None if is_awaiting_chunk else self._compute_motion(inputs.operator_action, state)
        if was_episode_moving and self.mode not in _MOVING_MODES and not fault:
            final_pose = tuple(self._previous_action.tolist())
            request = ObservationRequest(self.generation, final_pose, first_step=None)
        return ControllerOutputs(
            step=step,
            motion=motion,
            observation_request=request,
            termination=self._termination,
            rejection_reason=rejection_reason,
            state_changed=bool(motion or request or inputs.command or self.mode != initial_mode),
        )

    @property
    def _is_episode_moving(self) -> bool:
        return bool(self.episode) and self.mode in _MOVING_MODES

    def _enter_mode(self, mode: ControlMode, stop_reason: str = "") -> None:
        """Change the mode, and drop every action that was planned before the change."""
        self.mode = mode
        self.stop_reason = stop_reason
        self.generation += 1
        self._actions_by_step.clear()
        self._speed_scale = np.full_like(self._speed_scale, 1 if mode == "running" else REDUCED_SPEED_SCALE)
        self._next_decision_step = self._step
        self._missed_action_count = 0

    def _start_motion(self, mode: ControlMode, state: np.ndarray) -> None:
        """Enter `mode`, with the measured `state` as the start of the motion."""
        held_action = self._previous_action if self.mode == "holding" else None
        self._previous_action = self.spec.action_space.get_initial_action(state, held_action)
        if self._workcell_filter:
            self._previous_joints = self._workcell_filter.get_joint_positions(state)
            self._stationary_tick_count = 0
        self.auto_motion_allowed = True
        self._enter_mode(mode)

    def _hold_arm(self, stop_reason: str) -> None:
        self.auto_motion_allowed = False
        if self._is_episode_moving:
            self._mode_before_hold = self.mode
            self._enter_mode("holding", stop_reason)
        elif self.mode in ("resetting", "operator"):
            self._enter_mode("idle", stop_reason)

    def _enter_fault(self, stop_reason: str) -> None:
        self.auto_motion_allowed = False
        if self.mode != "fault":
            if self.mode != "awaiting_label":
                self._termination_reason = "fault"
            self._enter_mode("fault", stop_reason)

    def _end_episode(self, outcome: Outcome, reason: TerminationReason) -> None:
        self.episode = None
        self._termination = (outcome, reason)
        if self.mode != "fault":
            self._enter_mode("idle")

    def _handle_faults(self, inputs: ControllerInputs, state: np.ndarray) -> str | None:
        """Enter the fault mode if `inputs` show a fault, and return its description."""
        fault = safety_filter.detect_fault(inputs, self.spec)
        if not fault and self._workcell_filter:
            fault = self._workcell_filter.detect_fault(state)
        if fault:
            self._enter_fault(fault)
        if self._workcell_filter and inputs.fault:
            self.stop_reason = inputs.fault  # an arm's own controller reports the cause shortly after it stops
        elif self._is_clearing_fault and not fault:
            self._is_clearing_fault = False
            self.stop_reason = "The fault is cleared. Nothing moves until you press Enter again."
        return fault

    def _handle_command(self, command: Command, inputs: ControllerInputs, fault: str | None) -> str | None:
        """Apply `command`, or return the reason for rejecting it."""
        state = np.array(inputs.state)
        name = _describe_command(command)
        match command, self.mode:
            case ModeCommand("hold"), _:
                self._hold_arm("Held by the operator.")
            case ModeCommand("stop"), _ if self.episode:
                reason = self._termination_reason
                self._end_episode("unlabelled", "quit" if reason == "label" else reason)
            case ModeCommand("stop"), "resetting" | "operator":
                self._enter_mode("idle")
            case LabelCommand(is_auto_labeled=True), mode if mode not in ("running", "awaiting_label"):
                return f"Only the operator can label an episode in the mode {mode!r}."
            case LabelCommand(outcome), _ if self.episode:
                self._end_episode(outcome, self._termination_reason)
            case ModeCommand("resume"), "fault" if not fault:
                self._enter_mode("awaiting_label" if self.episode else "idle")
            case ModeCommand("clear"), "fault":
                self._is_clearing_fault = True  # the control loop forwards the command to the arm
            case _, "fault":
                return fault or self.stop_reason
            case ResetCommand(automatic=True) | StartCommand(automatic=True), _ if not self.spec.allows_auto_start:
                return f"An automatic {name} is not allowed outside a fenced cell; the operator must start the arm."
            case ResetCommand(automatic=True) | StartCommand(automatic=True), "idle" if not self.auto_motion_allowed:
                return f"An automatic {name} is not allowed after a hold or a fault; the operator must start the arm."
            case ResetCommand(pose=pose), "idle":
                self._reset_pose = pose or ()
                self._start_motion("resetting" if pose else "idle", state)
            case ModeCommand("teleoperate"), "idle":
                self._start_motion("operator", state)
            case StartCommand() as start, "idle":
                self.episode = start
                self._step = 0
                self._termination_reason = "label"
                self._start_motion("operator" if start.purpose == "demonstration" else "running", state)
            case ModeCommand("resume"), "holding":
                self._start_motion(self._mode_before_hold, state)
            case ModeCommand("take_over"), "running" if inputs.operator_action is None:
                return f"The command {name!r} needs a teleoperation device, and this rig has none."
            case ModeCommand("take_over"), "running":
                self._enter_mode("operator")
            case ModeCommand("hand_back"), "operator" if self.episode and self.episode.purpose != "demonstration":
                self._enter_mode("running")
            case _:
                return f"The command {name!r} is not allowed in the mode {self.mode!r}."
        return None

    def _check_termination(self, inputs: ControllerInputs) -> None:
        if inputs.succeeded:
            self._end_episode("success", "success")
        elif inputs.scene_ending:
            self._end_episode("failure", inputs.scene_ending)
        elif self.episode and self._step >= self.episode.max_steps:
            self._termination_reason = "time_limit"
            if inputs.succeeded is None:
                self._enter_mode("awaiting_label", "The time limit is reached.")
            else:
                self._end_episode("failure", "time_limit")

    def _enqueue_chunks(self, inputs: ControllerInputs) -> None:
        """Queue the unexpired actions of each chunk of the present generation."""
        for chunk in inputs.scheduled_chunks:
            if chunk.generation == self.generation and self.mode == "running":
                actions = enumerate(chunk.actions, chunk.first_step)
                self._actions_by_step |= {step: action for step, action in actions if step >= self._step}

    def _request_observation(self, state: np.ndarray) -> ObservationRequest | None:
        """Return a request if a decision is due, with the pose after the actions that are sent during the latency."""
        if self._step < self._next_decision_step:
            return None
        space = self.spec.action_space
        first_step = self._step + self.spec.lead_ticks
        self._next_decision_step = self._step + self.spec.chunk_ticks
        setpoint = (self._previous_action, self._previous_joints)
        committed_actions = []
        for step in range(self._step, first_step):
            queued_action = self._actions_by_step.get(step)
            filtered = None if queued_action is None else self._filter_action(queued_action, setpoint, state)
            setpoint = filtered or (space.get_hold_action(setpoint[0]), setpoint[1])
            committed_actions.append(setpoint[0])
        pose = space.predict_pose(state, np.reshape(committed_actions, (-1, len(space.names))))
        return ObservationRequest(self.generation, tuple(pose.tolist()), first_step if self.mode == "running" else None)

    def _filter_action(
        self, proposed_action: Vector, previous: Setpoint, state: np.ndarray, speed_scale: np.ndarray | float = 1.0
    ) -> Setpoint | None:
        """Return the nearest safe setpoint, or None if `proposed_action` is incomplete or not finite."""
        previous_action, previous_joints = previous
        action = safety_filter.filter_action(self.spec, proposed_action, previous_action, speed_scale)
        if action is None:
            return None
        if self._workcell_filter:
            return self._workcell_filter.clamp_to_workcell(action, previous, state, float(np.max(speed_scale)))
        return action, previous_joints

    def _select_action(self, operator_action: Vector | None) -> tuple[ActionSource, Vector] | None:
        """Return the unfiltered action of the present mode and its source, or None if the arm must not move."""
        if self.mode == "resetting":
            return "reset", self._reset_pose
        if self.mode == "operator":
            if operator_action is not None and self._workcell_filter:
                operator_action = self._workcell_filter.velocity_to_action(
                    operator_action, self._previous_action, self._previous_joints
                )
            if operator_action is not None:
                return "operator", operator_action
            self._hold_arm("The teleoperator gives no action.")
        if self.mode == "running":
            if self._step in self._actions_by_step:
                self._missed_action_count = 0
                return "policy", self._actions_by_step.pop(self._step)
            self._missed_action_count += 1
            is_localizing = self.episode and self.episode.instruction.images and self._missed_action_count > self._step
            timeout_s = LOCALIZATION_TIMEOUT_S if is_localizing else ACTION_TIMEOUT_S
            if self._missed_action_count <= self.spec.lead_ticks + timeout_s * self.spec.rate_hz:
                return "rest", tuple(self.spec.action_space.get_hold_action(self._previous_action).tolist())
            self._hold_arm("The policy server's actions are late or missing.")
        return None

    def _compute_motion(self, operator_action: Vector | None, state: np.ndarray) -> MotionRecord | None:
        """Select and filter this tick's action, and advance the episode or the reset."""
        selection = self._select_action(operator_action)
        if selection is None:
            return None
        source, proposed_action = selection
        previous = (self._previous_action, self._previous_joints)
        setpoint = self._filter_action(proposed_action, previous, state, self._speed_scale)
        if setpoint is None:
            self._enter_fault(f"The {source} proposed an action that is incomplete or not finite.")
            return None
        sent_action, self._previous_joints = setpoint
        # An axis is within one tick of its target if 1.5 times the speed limit would move it no farther.
        space = self.spec.action_space
        target = np.array(proposed_action)
        is_near_target = space.limit_action(target, sent_action) == space.limit_action(target, sent_action, 1.5)
        if self.mode == "operator":
            self._speed_scale[is_near_target] = 1
        if self.episode:
            self._step += 1
        elif self.mode == "resetting" and np.array_equal(sent_action, self._previous_action):
            self._finish_reset(bool(is_near_target.all()), state)
        else:
            self._stationary_tick_count = 0
        self._previous_action = sent_action
        return MotionRecord(source, proposed_action, tuple(sent_action.tolist()), tuple(self._previous_joints.tolist()))

    def _finish_reset(self, has_reached_pose: bool, state: np.ndarray) -> None:
        """End a reset whose setpoint no longer changes. An industrial arm is given time to reach the setpoint."""
        self._stationary_tick_count += 1
        if not self._workcell_filter:
            self._enter_mode("idle", "" if has_reached_pose else "The table or the other arm is in the way.")
        elif (
            self._workcell_filter.has_arrived(state, self._previous_joints)
            or self._stationary_tick_count > RESET_SETTLE_TIMEOUT_S * self.spec.rate_hz
        ):
            stop_reason = "A limit or an obstacle is in the way; drive nearer in `etude teleop`."
            self._enter_mode("idle", "" if has_reached_pose else stop_reason)
