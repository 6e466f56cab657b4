"""The result of one check that `etude doctor` lists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from etude_core.errors import EtudeError


@dataclass(frozen=True)
class CheckResult:
    """The outcome of a named check, with a description for the operator."""

    name: str
    status: Literal["ok", "todo", "fail"]  # todo: not an error yet, but a later command requires it
    text: str


MISSING_LEADER_RESULT = CheckResult("leaders", "todo", "Teleoperation needs a leader for each arm in rig.toml.")


def run_check(name: str, check_function: Callable[[], str]) -> CheckResult:
    """Return `ok` with the text that `check_function` returns, or `fail` with its `EtudeError` or `OSError`."""
    try:
        return CheckResult(name, "ok", check_function())
    except (EtudeError, OSError) as error:
        return CheckResult(name, "fail", str(error))


def require_checks_passed(*results: CheckResult) -> None:
    """Raise `EtudeError` with the text of the first result whose status is not `ok`."""
    for result in results:
        if result.status != "ok":
            raise EtudeError(result.text)
