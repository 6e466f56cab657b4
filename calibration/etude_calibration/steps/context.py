"""The input and the output of a calibration step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from etude_calibration.prompter import Prompter
from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace


@dataclass(frozen=True)
class StepContext:
    """The rig to calibrate, and the operator's options."""

    workspace: Workspace
    config: RigConfig
    prompter: Prompter
    device_names: Sequence[str]  # arms or cameras, in any letter case; empty selects all
    joint_name: str | None  # the only servo to set up; None selects all
    board_center_m: tuple[float, float]  # x and y of the board on the table, in the rig's frame


@dataclass(frozen=True)
class StepResult:
    """A summary for the operator, and the command to run next."""

    message: str
    next_command: str


CalibrationStep = Callable[[StepContext], StepResult]


def select_names(requested_names: Sequence[str], available_names: Iterable[str]) -> list[str]:
    """Return `requested_names` in lowercase, or all `available_names` if none is requested."""
    available = list(available_names)
    if unknown := [name for name in requested_names if name.lower() not in available]:
        raise EtudeError(f"{unknown[0]!r} is not one of {', '.join(available)}.")
    return [name.lower() for name in requested_names] or available
