"""A scripted operator at an emulated rig, who resets the scene and labels by the emulator's success condition."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.cli_driver import CliDriver, EmulatorProcess, wait_until


def start_episode(operator: CliDriver, emulator: EmulatorProcess, task: str, seed: int) -> float:
    """Reset the scene to layout `seed` and start an episode. Return the monotonic time of the key press."""
    while "start" not in operator.wait_for_event("prompt", "Press")["text"]:
        operator.press_key("\n")  # to clear a fault, or to go home
    emulator(f"task {task} {seed}")
    time.sleep(0.3)  # until the cameras show the new layout
    return operator.press_key("\n")


def teach_koch_home(operator: CliDriver, emulator: EmulatorProcess) -> None:
    """Make the ready pose the home pose, in a command that asks for one."""
    operator.wait_for_event("prompt", "follow you")
    operator.teach_home_pose(emulator)


def record_demonstrations(
    root: Path,
    emulator: EmulatorProcess,
    task: str,
    episode_count: int,
    teach_home: Callable[[CliDriver, EmulatorProcess], None] | None,
) -> None:
    """Record the scripted demonstrations of layouts 0 to `episode_count` - 1 through `etude record`."""
    instruction = emulator(f"task {task}")["instruction"]
    with CliDriver(root, "record", "--instruction", instruction, "--episodes", str(episode_count)) as operator:
        if teach_home:
            teach_home(operator, emulator)
        for seed in range(episode_count):
            start_episode(operator, emulator, task, seed)
            operator.wait_for_event("prompt", "You are driving")
            emulator("demonstrate")
            wait_until(lambda: emulator("status")["succeeded"])
            operator.press_key("s")
        operator.wait_for_event("result")


class ScriptedOperator:
    """Responds to prompts in any order. Raises ChildProcessError if the command exits."""

    def __init__(self, operator: CliDriver, label_callback: Callable[[ScriptedOperator], object] | None = None) -> None:
        self.operator = operator
        self._label_callback = label_callback or (lambda scripted_operator: scripted_operator.label_episode("f"))
        self._handled_event_count = 0  # events up to the latest label

    @property
    def current_prompt(self) -> str:
        events = self.operator.drain_events()[self._handled_event_count :]
        return next((event["text"] for event in reversed(events) if event["event"] == "prompt"), "")

    def wait_for_text(self, text: str, start_index: int, timeout_s: float = 10) -> float:
        """Return the arrival time of the first event from `start_index` that contains `text`, or infinity."""

        def get_arrival_times() -> list[float]:
            return [
                event["heard"] for event in self.operator.drain_events()[start_index:] if text in event.get("text", "")
            ]

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: get_arrival_times() or self.operator.process.poll() is not None, timeout_s)
        return min(get_arrival_times(), default=math.inf)

    def label_episode(self, key: str) -> bool:
        """Press the label `key` if an episode is running. Return whether the label was accepted."""
        if not self.current_prompt.startswith(("The policy", "You are", "HELD", "FAULT", "Label")):
            return False
        start_index = len(self.operator.events)
        self.operator.press_key(key)
        if is_labeled := self.wait_for_text("Labelled", start_index, timeout_s=1) < math.inf:
            self._handled_event_count = start_index
        return is_labeled

    def advance_to_policy_control(self) -> None:
        """Confirm prompts and label episodes until the policy is driving."""

        def respond_to_prompt() -> bool:
            if self.operator.process.poll() is not None:
                raise ChildProcessError(*[event["text"] for event in self.operator.events if event["event"] == "error"])
            if self.current_prompt.startswith(("Press", "HELD")):
                self.operator.press_key("\n")
            elif self.current_prompt.startswith(("You are", "FAULT", "Label")):
                self._label_callback(self)
            return self.current_prompt == "The policy is driving"

        try:
            wait_until(respond_to_prompt, timeout_s=90)
        except TimeoutError:
            texts = [event.get("text") for event in self.operator.events[-20:]]
            raise TimeoutError(f"the policy did not start; latest events: {texts}") from None
