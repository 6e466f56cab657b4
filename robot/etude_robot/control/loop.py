"""The control loop. Each tick gathers the inputs, runs the controller and executes its outputs."""

import gc
import signal
import sys
import time
from dataclasses import replace

import numpy as np

from etude_core.schema.episode_records import (
    Command,
    ControllerInputs,
    ModeCommand,
    MotionRecord,
    ResetCommand,
    SceneSeed,
    StartCommand,
)
from etude_core.transport.messages import (
    Acknowledgment,
    DisableTorque,
    ErrorReply,
    Heartbeat,
    Hello,
    Jog,
    Message,
    Ready,
    RobotStatus,
)
from etude_core.transport.service import LaunchConfig
from etude_core.transport.sockets import Client, Request, Server
from etude_robot.control.controller import Controller
from etude_robot.control.policy_client import PolicyClient
from etude_robot.control.status_logging import ModeLogger, log_in_background
from etude_robot.interfaces import Frame, Rig
from etude_robot.recording.episode_tracker import EpisodeTracker

STATUS_PERIOD_S = 0.1
HEARTBEAT_TIMEOUT_S = 0.75
MAX_MESSAGES_PER_TICK = 50  # so that a flood of messages cannot delay a tick


class ControlLoop:
    """Runs the `Controller` on `rig`, serves the console's requests and records episodes."""

    def __init__(self, rig: Rig, launch: LaunchConfig) -> None:
        if pairing := launch.pairing:
            rig = replace(rig, name=pairing.robot)
        self._rig = rig
        self._controller = Controller(rig.spec)
        self._policy_client = PolicyClient(launch, real_time=not rig.clock.is_lock_step)
        self._episode_tracker = EpisodeTracker(rig, launch.workspace.episodes, self._policy_client)
        self._console = Client(launch.get_ipc_address("console"))
        self._server = Server(launch.get_ipc_address("robot"))
        self._scene_seed: SceneSeed | None = None
        self._motion_request: Request | None = None  # a reset or a teleoperation; it gets its reply when it ends
        self._latest_frames: dict[str, Frame] = {}
        self._reported_generation = self._controller.generation
        self._report_time = 0.0
        self._last_message_time = 0.0
        self._max_lateness_s = 0.0
        self._mode_logger = ModeLogger()
        self._stopping = False

    @log_in_background()
    def run(self) -> None:
        """Run ticks until SIGTERM, and then finalize any open episode as unlabelled."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        sys.setswitchinterval(0.0005)  # the longest time in seconds that another thread holds the GIL
        gc.freeze()  # a full collection over every imported module would take longer than a tick
        try:
            while not self._stopping:
                self._rig.clock.advance_tick()
                self._run_tick(self._receive_command())
                self._reply_to_finished_requests()
            self._run_tick(Request(b"", 0, ModeCommand("stop")))
        finally:
            self._episode_tracker.recorder.close()

    def _receive_command(self) -> Request | None:
        """Answer queries until a command arrives or the queue is empty.

        Only this method blocks on another process, and only on a lock-step clock.
        """
        timeout_s = 0.0
        if self._rig.clock.is_lock_step:
            while self._policy_client.is_awaiting_chunk and not self._stopping:
                self._policy_client.poll_replies(0.05)
            if self._controller.mode not in ("running", "operator", "resetting"):
                timeout_s = 0.002 if self._episode_tracker.finalizing_episodes else 0.05
        self._policy_client.poll_replies(0)
        for _ in range(MAX_MESSAGES_PER_TICK):
            if (request := self._server.receive(timeout_s)) is None:
                break
            self._last_message_time = time.monotonic()
            timeout_s = 0
            if isinstance(request.message, Command):
                return request
            self._server.send_reply(request, self._handle_message(request.message))
        return None

    def _handle_message(self, message: Message) -> Message:
        match message:
            case Hello():
                return Ready("cpu", self._rig.spec)
            case Heartbeat():
                return Acknowledgment()
            case Jog(axis, direction) if self._rig.jog_axis:
                self._rig.jog_axis(axis, direction)
                return Acknowledgment()
            case DisableTorque():
                is_parked = self._controller.mode == "idle" and self._rig.arm.disable_torque(
                    interrupted=not self._controller.auto_motion_allowed
                )
                return Acknowledgment() if is_parked else ErrorReply("The arm is not parked.")
        return ErrorReply(f"This robot does not take {type(message).__name__}.")

    def _run_tick(self, request: Request | None) -> None:
        rig = self._rig
        controller = self._controller
        command = request.message if request and isinstance(request.message, Command) else None
        reading = rig.arm.read()
        scheduled_chunks, policy_fault = self._policy_client.pop_results()
        needs_operator_action = controller.mode == "operator" or isinstance(command, StartCommand | ModeCommand)
        operator_action = rig.teleoperator.get_action() if rig.teleoperator and needs_operator_action else None
        inputs = ControllerInputs(
            time=rig.clock.now(),
            state=tuple(reading.state.tolist()),
            state_time=reading.time,
            command=command,
            scheduled_chunks=scheduled_chunks,
            operator_action=None if operator_action is None else tuple(operator_action.tolist()),
            succeeded=rig.scene.check_success() if rig.scene else None,
            scene_ending=rig.get_scene_ending() if rig.get_scene_ending else None,
            fault=reading.fault or rig.cameras.fault or policy_fault or self._episode_tracker.recorder.fault,
            console_alive=rig.clock.is_lock_step or time.monotonic() - self._last_message_time < HEARTBEAT_TIMEOUT_S,
        )
        generation = controller.generation
        lateness_s = inputs.time - rig.clock.scheduled_time
        outputs = controller.run_tick(inputs)

        # A real arm is commanded first, to minimize latency. A simulator steps on an action, so it is observed first.
        if not rig.scene:
            self._send_motion(outputs.motion)
        if request:
            self._apply_command(request, outputs.rejection_reason, generation)
        frames = rig.cameras.capture_frames(required=outputs.observation_request is not None)
        self._episode_tracker.add_tick(inputs, controller.mode, outputs, frames, lateness_s)
        if rig.scene:
            self._send_motion(outputs.motion)
        self._mode_logger.log_change(controller.mode, controller.stop_reason)
        self._latest_frames |= frames
        self._max_lateness_s = max(self._max_lateness_s, lateness_s)
        self._publish_status(outputs.step, inputs, reading.clearable)

    def _send_motion(self, motion: MotionRecord | None) -> None:
        if motion:
            action = np.array(motion.sent_action)
            self._rig.arm.send(np.append(action, motion.joints))
            if self._rig.teleoperator:
                self._rig.teleoperator.mirror_action(None if motion.source == "operator" else action)

    def _apply_command(self, request: Request, rejection_reason: str | None, generation: int) -> None:
        match request.message:
            case _ if rejection_reason:
                self._server.send_reply(request, ErrorReply(rejection_reason))
            case ResetCommand(scene_seed):
                self._motion_request = request
                self._scene_seed = scene_seed
                if self._rig.scene and scene_seed:
                    self._rig.scene.reset_scene(scene_seed)
            case ModeCommand("teleoperate"):
                self._motion_request = request
            case ModeCommand("clear") if self._rig.clear_fault:
                self._rig.clear_fault()
                self._server.send_reply(request, Acknowledgment())
            case StartCommand() as start:
                self._episode_tracker.begin_episode(request, start, generation, self._scene_seed)
            case _:
                self._server.send_reply(request, Acknowledgment())

    def _reply_to_finished_requests(self) -> None:
        controller = self._controller
        if self._motion_request and controller.mode in ("idle", "fault"):
            self._server.send_reply(
                self._motion_request, ErrorReply(controller.stop_reason) if controller.stop_reason else Acknowledgment()
            )
            self._motion_request = None
        if finalized_episode := self._episode_tracker.pop_finalized_episode():
            self._server.send_reply(*finalized_episode)

    def _publish_status(self, step: int, inputs: ControllerInputs, clearable: bool) -> None:
        controller = self._controller
        now = time.monotonic()
        if controller.generation != self._reported_generation or now - self._report_time > STATUS_PERIOD_S:
            images = {camera: frame.image for camera, frame in self._latest_frames.items()}
            self._console.send_message(
                RobotStatus(
                    robot=self._rig.name,
                    mode=controller.mode,
                    stop_reason=controller.stop_reason,
                    step=step,
                    state=inputs.state,
                    lateness_s=self._max_lateness_s,
                    images=images,
                    clearable=clearable,
                )
            )
            self._reported_generation = controller.generation
            self._report_time = now
            self._max_lateness_s = 0.0
