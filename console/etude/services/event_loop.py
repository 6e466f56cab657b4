"""The console's event loop, which every command that runs services uses: RPC clients, keys, heartbeats and display."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from etude.services.encoder_selection import select_encoder_spec
from etude.services.health_monitor import HealthMonitor
from etude.services.launcher import ServiceProcesses, launch_services
from etude.services.rpc_clients import ServiceClients
from etude.ui.keyboard import Keyboard, KeyPress
from etude.ui.line_display import Display, open_display
from etude.ui.state import Stage, UiState
from etude_core.config.training_config import FeatureEncoderConfig
from etude_core.errors import QuitRequested
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.model_files import prepare_training
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    Acknowledgment,
    Heartbeat,
    Hello,
    LoadEncoders,
    Message,
    Pretrain,
    ProgressEvent,
    Ready,
    RobotStatus,
    ServiceRole,
    TrainingProgress,
    TrainReward,
    UseRanking,
    UseReward,
)
from etude_core.transport.service import Device, RobotOptions

HEARTBEAT_INTERVAL_S = 0.1
DEFAULT_ENCODER = EncoderSpec("int8")

logger = logging.getLogger(__name__)


def _handle_quit_key(press: KeyPress) -> None:
    if press.action == "quit":
        raise QuitRequested


class EventLoop:
    """Polls the keys, sends heartbeats and renders `ui_state` whenever a caller waits on `clients`."""

    robot_spec: RobotSpec  # set by `initialize_services`, if there is a robot

    def __init__(self, services: ServiceProcesses, ui_state: UiState, display: Display, keyboard: Keyboard) -> None:
        self.ui_state = ui_state
        self.keyboard = keyboard
        self.workspace = services.launch_config.workspace
        self.clients = ServiceClients(services, on_event=self._handle_event, on_tick=self._run_tick)
        self.on_key_press: Callable[[KeyPress], None] = _handle_quit_key
        self.tick_callbacks: list[Callable[[], None]] = []
        self._launch_config = services.launch_config
        self._display = display
        self._health_monitor = HealthMonitor(services, self.clients, ui_state)
        self._next_heartbeat_time = 0.0
        self.set_key_hints(quit="quit")
        if keyboard.has_terminal:
            self.clients.enable_stdin_wakeup()

    @contextlib.contextmanager
    def subscribe(
        self, on_tick: Callable[[], None], on_key_press: Callable[[KeyPress], None] | None = None
    ) -> Iterator[None]:
        """During the block, call `on_tick` on every tick, and route the keys to `on_key_press` if it is given."""
        previous_key_handler = self.on_key_press
        self.on_key_press = on_key_press or previous_key_handler
        self.tick_callbacks.append(on_tick)
        try:
            yield
        finally:
            self.tick_callbacks.remove(on_tick)
            self.on_key_press = previous_key_handler

    def set_key_hints(self, **hints: str) -> None:
        """Enable the given actions' keys, and disable the others. Each value is the text shown beside the key."""
        key_names: dict[str, str] = {action: key for action, key in self.keyboard.bindings.items()}  # noqa: C416
        self.ui_state.key_hints = {action: (key_names[action], hint) for action, hint in hints.items()}

    def initialize_services(
        self, encoder_spec: EncoderSpec = DEFAULT_ENCODER, features: FeatureEncoderConfig | None = None
    ) -> float:
        """Wait until every service is ready, and return the seconds spent on downloads.

        A new workspace pins `encoder_spec` with the values of `features`. In any other, a value of `features` that
        differs from the pinned one raises `EtudeError`.
        """
        download_time_s = 0.0
        with self.track_stage(Stage("start", "Start the services")):
            replies = {role: self.clients.call(role, Hello(), Ready) for role in self._launch_config.roles}
            self.ui_state.devices = {role: reply.device for role, reply in replies.items()}
            if "robot" in replies and replies["robot"].robot:
                self.robot_spec = replies["robot"].robot
            if "policy" in replies:
                is_on_gpu = replies["policy"].device == "cuda"
                start_time = time.monotonic()
                select_encoder_spec(
                    self.workspace,
                    default=replace(encoder_spec, precision="fp16") if is_on_gpu else encoder_spec,
                    features=features or FeatureEncoderConfig(),
                    download_weights=not self._launch_config.paired,
                )
                download_time_s = time.monotonic() - start_time
                self.ui_state.devices["policy"] = self.clients.call("policy", LoadEncoders(), Ready).device
        return download_time_s

    def enable_service_restarts(self) -> None:
        """From now on, restart a server that exits. An exited robot process waits for `clients.restart_robot`."""
        self.clients.allow_restarts(self._launch_config.roles)

    @contextlib.contextmanager
    def track_stage(self, stage: Stage) -> Iterator[Stage]:
        """Show `stage` as the current one, and mark it finished if the block raises no exception."""
        self.ui_state.stages.append(stage)
        self.ui_state.progress_history = []
        yield stage
        stage.is_finished = True
        self._display.render_state(self.ui_state)

    def train_model(self, request: TrainReward | Pretrain) -> None:
        """Train `request.model` in a stage of its own, unless the workspace has that model intact."""
        is_reward = isinstance(request, TrainReward)
        stage = Stage(
            name="reward" if is_reward else "pretraining",
            title="Train the reward" if is_reward else "Pretrain the policy",
            total_count=request.steps,
            unit="updates",
            is_counted_by_service=True,
        )
        with self.track_stage(stage):
            if prepare_training(self.workspace, request.model):
                self.clients.call("reward" if is_reward else "learner", request, Acknowledgment)
            stage.completed_count = stage.total_count

    def select_reward(self, model_name: str | None, use_ranking: bool) -> None:
        """Score live frames with the reward `model_name`, and if `use_ranking`, rank action chunks by its value."""
        if model_name:
            self.clients.call("reward", UseReward(model_name), Acknowledgment)
        self.clients.call("policy", UseRanking(model_name if use_ranking else None), Acknowledgment)

    def _handle_event(self, event: Message) -> None:
        ui_state = self.ui_state
        match event:
            case RobotStatus():
                previous = ui_state.robot_status
                is_changed = not previous or (previous.mode, previous.stop_reason) != (event.mode, event.stop_reason)
                if is_changed and (event.stop_reason or event.mode == "fault"):
                    logger.info("The robot is in mode %s at step %d: %s", event.mode, event.step, event.stop_reason)
                ui_state.robot_status = event
                ui_state.tick_lateness_s.append(event.lateness_s)
            case ProgressEvent():
                is_same_episode = ui_state.latest_progress and event.episode == ui_state.latest_progress.episode
                history = ui_state.progress_history if is_same_episode else []
                ui_state.progress_history = [*history, event.progress]
                ui_state.latest_progress = event
            case TrainingProgress():
                stage = ui_state.current_stage
                if stage.is_counted_by_service and not stage.is_finished:
                    stage.completed_count = event.step_count

    def _run_tick(self) -> None:
        """Heartbeats come from the thread that reads the keys, so they stop when a blocked terminal stops it."""
        for press in self.keyboard.poll_key_presses():
            self.on_key_press(press)
        now = time.monotonic()
        if "robot" in self.ui_state.devices and now > self._next_heartbeat_time:
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_S
            self.clients.send_message("robot", Heartbeat())
        self._health_monitor.poll_health()
        for callback in self.tick_callbacks:
            callback()
        self._display.render_state(self.ui_state)


@contextlib.contextmanager
def start_event_loop(
    workspace: Workspace,
    device: Device,
    modules: Mapping[ServiceRole, str],
    ui_state: UiState,
    keyboard: Keyboard,
    as_json: bool,
    allow_remote: bool = True,
    robot_options: RobotOptions | None = None,
) -> Iterator[EventLoop]:
    """Capture the keyboard, open the display and launch `modules`. The caller then calls `initialize_services`."""
    with (
        keyboard.capture_keyboard(),
        contextlib.closing(open_display(as_json)) as display,
        launch_services(workspace, device, modules, allow_remote=allow_remote, robot_options=robot_options) as services,
    ):
        event_loop = EventLoop(services, ui_state, display, keyboard)
        with contextlib.closing(event_loop.clients):
            yield event_loop
