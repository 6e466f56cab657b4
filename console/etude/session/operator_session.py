"""One operator session at a real-time rig: its preflight checks, services, input devices, web page and parking."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from etude import diagnostics
from etude.services.event_loop import EventLoop, start_event_loop
from etude.session.episode_runner import EpisodeRunner
from etude.session.parking import TORQUE_ON_WARNING, park_arm
from etude.ui.input_devices import open_input_devices
from etude.ui.keyboard import Keyboard
from etude.ui.state import UiState
from etude_calibration import camera_shift
from etude_core.config.rig_config import RigConfig, load_rig_config
from etude_core.errors import EtudeError, QuitRequested
from etude_core.schema.episode_records import Outcome
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import ServiceRole
from etude_core.transport.service import Device, RobotOptions

ROBOT_MODULES: dict[ServiceRole, str] = {"robot": "etude_robot"}


@dataclass(frozen=True)
class SessionOptions:
    """The settings that every real-time command has."""

    device: Device = "cpu"
    web_port: int = 0  # 0 selects any free port
    as_json: bool = False
    decision_period_s: float = 0.0  # 0 selects the robot's default


@dataclass(frozen=True)
class OperatorSession:
    """The running services of a real-time command."""

    event_loop: EventLoop
    rig: RigConfig
    uses_policy: bool
    relabel_requests: queue.SimpleQueue[tuple[str, Outcome]]  # from the web server's threads

    def run_and_park(self, runner: EpisodeRunner, run_task: Callable[[], None]) -> str:
        """Call `run_task` with the keys routed to `runner`, park the arm, and return a sentence on the arm's state.

        The quit key ends `run_task` without an error. After an error, the arm holds and is not parked.
        """

        def handle_tick() -> None:
            runner.handle_tick()
            while not self.relabel_requests.empty():
                runner.state_machine.relabel_episode(*self.relabel_requests.get())

        with self.event_loop.subscribe(on_key_press=runner.state_machine.handle_key, on_tick=handle_tick):
            try:
                if self.uses_policy and not self.rig.is_simulated:
                    self._check_camera_shifts()
                run_task()
            except QuitRequested:
                pass
            except (EtudeError, OSError, KeyboardInterrupt) as error:
                if self.rig.requires_parking:
                    error.add_note(TORQUE_ON_WARNING)
                raise
            return park_arm(self.event_loop, runner.state_machine) if self.rig.requires_parking else ""

    def _check_camera_shifts(self) -> None:
        ui_state = self.event_loop.ui_state
        self.event_loop.clients.wait_until(lambda: ui_state.robot_status and ui_state.robot_status.images)
        status = ui_state.robot_status
        images = camera_shift.select_fixed_cameras(self.rig, status.images if status else {})
        for camera, shift in camera_shift.measure_camera_shifts(self.event_loop.workspace.episodes, images).items():
            if warning := camera_shift.format_shift_warning(camera, shift):
                raise EtudeError(warning)


@contextlib.contextmanager
def open_session(
    workspace: Workspace,
    options: SessionOptions,
    heading: str | Instruction,
    server_modules: Mapping[ServiceRole, str],
    allow_task_change: bool = False,
) -> Iterator[OperatorSession]:
    """Check the rig, and run the robot process, `server_modules`, the input devices and the web page.

    With no `server_modules`, only the operator drives. If `allow_task_change`, the page may change the instruction's
    text as well as its images.
    """
    from etude.ui.web.server import WebUi  # `etude doctor` imports this module and serves no page

    rig = load_rig_config(workspace.rig_config_path)
    diagnostics.require_rig_ready(workspace, rig, uses_policy=bool(server_modules))
    ui_state = UiState(str(heading), is_task_fixed=not allow_task_change, bell_enabled=rig.keys.bell)
    if isinstance(heading, Instruction):
        ui_state.set_instruction(heading)
    keyboard = Keyboard(rig.keys.terminal)
    relabel_requests: queue.SimpleQueue[tuple[str, Outcome]] = queue.SimpleQueue()
    web_ui = WebUi(
        workspace,
        ui_state,
        on_key_press=keyboard.external_presses.put,
        on_relabel=lambda episode_name, outcome: relabel_requests.put((episode_name, outcome)),
    )
    with (
        open_input_devices(workspace, rig.keys, keyboard.external_presses.put),
        web_ui.serve_web_ui(options.web_port),
        start_event_loop(
            workspace,
            device=options.device,
            modules={**server_modules, **ROBOT_MODULES},
            ui_state=ui_state,
            keyboard=keyboard,
            as_json=options.as_json,
            robot_options=RobotOptions(decision_period_s=options.decision_period_s),
        ) as event_loop,
    ):
        try:
            event_loop.initialize_services()
        except QuitRequested:
            raise KeyboardInterrupt from None
        event_loop.enable_service_restarts()
        yield OperatorSession(event_loop, rig, uses_policy=bool(server_modules), relabel_requests=relabel_requests)
