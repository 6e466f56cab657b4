"""The state that the terminal and the web page display."""

from collections import deque
from dataclasses import dataclass, field

from etude.services.launcher import SERVICE_NAMES
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import ControlMode, EpisodeSummary
from etude_core.schema.instruction import Instruction
from etude_core.transport.messages import ErrorReply, Message, ProgressEvent, RobotStatus, ServiceHealth, ServiceRole

RECENT_EPISODE_COUNT = 20
WARNING_SUCCESS_RATE_THRESHOLD = 0.5
_SERVICE_STATE_TEXTS = {"exited": "DEAD", "paused": "PAUSED", "unreachable": "OUT OF REACH"}


def compute_success_rate(episodes: list[EpisodeSummary]) -> float | None:
    """Return the fraction of the labeled `episodes` that succeeded, or None if none is labeled."""
    outcomes = [episode.outcome == "success" for episode in episodes if episode.is_labeled]
    return sum(outcomes) / len(outcomes) if outcomes else None


def _format_health(health: ServiceHealth | None) -> str:
    if health is None:
        return "up"
    return f"{health.memory_bytes / 1e6:.0f} MB" if health.state == "running" else _SERVICE_STATE_TEXTS[health.state]


@dataclass
class Stage:
    """One step of a command, with its progress and its episodes."""

    name: str  # in JSON events
    title: str
    total_count: int = 0  # 0 if there is no limit
    unit: str = ""  # of the counts, for display only
    completed_count: int = 0
    episodes: list[EpisodeSummary] = field(default_factory=list)
    is_finished: bool = False
    is_counted_by_service: bool = False  # whether `TrainingProgress` events set `completed_count`

    @property
    def count_text(self) -> str:
        """The progress, such as "3/20 episodes". Empty if there is no unit."""
        total_text = f"/{self.total_count:,}" if self.total_count else ""
        return f"{self.completed_count:,}{total_text} {self.unit}" if self.unit else ""

    @property
    def success_rate(self) -> float | None:
        """The success rate. In practice it covers only the recent episodes, since the policy changes."""
        is_practice = self.episodes and self.episodes[0].start.purpose == "practice"
        return compute_success_rate(self.episodes[-RECENT_EPISODE_COUNT:] if is_practice else self.episodes)


@dataclass
class UiState:
    """Written by the event loop, and read by the displays."""

    heading: str = ""
    instruction: Instruction | None = None  # of the next episode
    is_task_fixed: bool = True  # if so, only the instruction's images may change
    web_ui_url: str = ""
    devices: dict[ServiceRole, str] = field(default_factory=dict)
    service_health: dict[ServiceRole, ServiceHealth] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)
    robot_status: RobotStatus | None = None
    tick_lateness_s: deque[float] = field(default_factory=lambda: deque(maxlen=50))  # the maximum in each status
    progress_history: list[float] = field(default_factory=list)  # the reward's, in the latest episode
    policy: str = ""  # the version in use, and whether it is learning
    learner_error: str = ""  # why the learner's latest request failed; empty once one succeeds
    learner_warnings: list[str] = field(default_factory=list)  # of damaged files that it recovered from or skipped
    prompt: str = ""  # what the operator is to do now
    key_hints: dict[str, tuple[str, str]] = field(default_factory=dict)  # by action: the key, and what it does here
    last_message: str = ""  # such as the effect of the last key
    message_count: int = 0
    bell_enabled: bool = False
    alert_count: int = 0  # each alert rings the bell, for an operator who may be away
    latest_progress: ProgressEvent | None = None

    @property
    def current_stage(self) -> Stage:
        """The latest stage."""
        return self.stages[-1]

    @property
    def robot_mode(self) -> ControlMode:
        """The robot's latest mode, or `idle` if it has sent no status."""
        return self.robot_status.mode if self.robot_status else "idle"

    @property
    def arm_text(self) -> str:
        """The robot's mode and step."""
        if self.robot_status is None:
            return ""
        mode = {"operator": "operator in control"}.get(self.robot_status.mode, self.robot_status.mode.replace("_", " "))
        return f"{mode}, step {self.robot_status.step}"

    @property
    def warning(self) -> str:
        """The learner's failure, or else the reachability value's warning, or else the learner's latest warning."""
        if self.learner_error:
            return f"Nothing is being learned: {self.learner_error}"
        return self._reachability_warning or "".join(self.learner_warnings[-1:])

    @property
    def _reachability_warning(self) -> str:
        """The reachability value's warning, while the policy drives.

        That model knows only demonstrations, so a high success rate suppresses it.
        """
        if not (self.latest_progress and self.progress_history and self.robot_mode == "running"):
            return ""
        success_rate = self.current_stage.success_rate or 0
        return self.latest_progress.warning if success_rate < WARNING_SUCCESS_RATE_THRESHOLD else ""

    @property
    def timing_text(self) -> str:
        """The control loop's largest recent lateness. Empty if no tick was late."""
        max_lateness_s = max(self.tick_lateness_s, default=0)
        return f"worst tick {1000 * max_lateness_s:.1f} ms late in the last 5 s" if max_lateness_s else ""

    @property
    def service_lines(self) -> list[str]:
        """One line for each service, with its health and its device."""
        return [
            f"{SERVICE_NAMES[role]}: {_format_health(self.service_health.get(role))}, {device}"
            for role, device in self.devices.items()
        ]

    def show_message(self, message: str) -> None:
        """Replace the message line."""
        self.last_message = message
        self.message_count += 1

    def alert_operator(self, message: str) -> None:
        """Replace the message line, and ring the terminal's bell."""
        self.show_message(message)
        self.alert_count += 1

    def show_error_reply(self, reply: Message) -> None:
        """Show the reason of `reply` if it is an `ErrorReply`."""
        if isinstance(reply, ErrorReply):
            self.show_message(reply.reason)

    def set_instruction(self, instruction: Instruction) -> None:
        """Use `instruction` for the next episode and as the heading."""
        self.instruction = instruction
        self.heading = f'"{instruction.text}"'

    def validate_instruction_change(self, instruction: Instruction) -> None:
        """Raise `EtudeError` unless the running command lets the operator switch to `instruction`."""
        if self.instruction is None:
            raise EtudeError("This command takes no instruction.")
        if self.is_task_fixed and instruction.task_digest != self.instruction.task_digest:
            raise EtudeError("Only the pictures can change here; for other words, run the command again with them.")
