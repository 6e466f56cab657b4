"""Runs episodes of `etude record`, `practice` or `eval` on the Koch emulator, and recovers from holds and faults."""

import contextlib
import math
import time
from dataclasses import dataclass

from tests.support.cli_driver import CliDriver, EmulatorProcess, wait_until

PROMPT_TIMEOUT_S = 300.0  # includes the start of the services
KEY_TIMEOUT_S = 3.0  # for the prompt to change after a key press
FRAME_DELAY_S = 0.2  # until the cameras show a new layout
POLL_PERIOD_S = 0.04
MAX_RECOVERY_COUNT = 10  # of key presses that clear a fault or retry the move to the home pose
DEMONSTRATION_TIME_LIMIT_S = 12.0
_POLICY_PROMPT = "The policy is driving"
_OPERATOR_PROMPT = "You are driving"
_EPISODE_PROMPTS = (_POLICY_PROMPT, _OPERATOR_PROMPT, "HELD", "FAULT", "Label")


@dataclass(frozen=True)
class EpisodeResult:
    succeeded: bool
    duration_s: float  # excludes holds
    taken_over: bool
    interruption_count: int  # holds and faults


class KochOperator:
    """Labels by the emulator's success condition. Raises ChildProcessError or TimeoutError if it cannot continue."""

    def __init__(self, cli: CliDriver, emulator: EmulatorProcess, task: str) -> None:
        self._cli = cli
        self._emulator = emulator
        self._task = task

    def _get_prompt(self) -> str:
        events = self._cli.drain_events()
        if events and events[-1]["event"] == "exit":
            raise ChildProcessError(self._format_recent_events())
        return next((event["text"] for event in reversed(events) if event["event"] == "prompt"), "")

    def _format_recent_events(self) -> str:
        return " | ".join([event["text"].strip() for event in self._cli.events if "text" in event][-12:])

    def _wait_for_prompt(self, *prefixes: str) -> str:
        try:
            wait_until(lambda: self._get_prompt().startswith(prefixes), PROMPT_TIMEOUT_S)
        except TimeoutError:
            raise TimeoutError(f"no prompt starts with {prefixes}: {self._format_recent_events()}") from None
        return self._get_prompt()

    def _press_key(self, key: str) -> None:
        """Press `key`, and wait up to `KEY_TIMEOUT_S` for another prompt."""
        start_index = len(self._cli.drain_events())
        self._cli.press_key(key)
        with contextlib.suppress(TimeoutError):
            wait_until(
                lambda: any(event["event"] == "prompt" for event in self._cli.drain_events()[start_index:]),
                KEY_TIMEOUT_S,
            )

    def wait_until_ready(self) -> None:
        """Clear faults and move to the home pose, until Enter would start an episode."""
        for attempt in range(MAX_RECOVERY_COUNT):
            prompt = self._wait_for_prompt("Press")
            if "to start" in prompt:
                return
            if attempt:  # an object may be blocking the arm
                self._emulator(f"task {self._task} {attempt}")
            self._press_key("\n")
        raise TimeoutError(f"the arm did not reach the home pose: {self._format_recent_events()}")

    def _start_episode(self, seed: int) -> None:
        for _ in range(MAX_RECOVERY_COUNT):
            self.wait_until_ready()
            self._emulator(f"task {self._task} {seed}")
            time.sleep(FRAME_DELAY_S)
            self._press_key("\n")
            if not self._wait_for_prompt("Press", *_EPISODE_PROMPTS).startswith("Press"):
                return
        raise TimeoutError(f"the episode with seed={seed} did not start: {self._format_recent_events()}")

    def _label_episode(self, key: str) -> None:
        self._cli.press_key(key)
        self._emulator("release")
        self._wait_for_prompt("Press")

    def run_episode(self, seed: int, time_limit_s: float, takeover_after_s: float = math.inf) -> EpisodeResult:
        """Run and label one episode on layout `seed`. A hold is resumed, and a fault ends the episode.

        After `takeover_after_s` the operator takes over. Whenever the operator drives, the emulator's script has
        `DEMONSTRATION_TIME_LIMIT_S` to succeed, in place of what remains of `time_limit_s`.
        """
        self._start_episode(seed)
        duration_s = 0.0
        interruption_count = 0
        taken_over = False
        is_demonstrating = False
        while True:
            poll_time = time.monotonic()
            prompt = self._get_prompt()
            succeeded = self._emulator("status")["succeeded"]
            interruption_count += prompt.startswith(("HELD", "FAULT"))
            if succeeded or duration_s >= time_limit_s or prompt.startswith(("FAULT", "Label", "Press")):
                break
            if prompt.startswith("HELD"):
                if interruption_count > MAX_RECOVERY_COUNT:
                    break
                self._press_key("\n")
                continue
            if prompt.startswith(_OPERATOR_PROMPT) and not is_demonstrating:
                self._emulator("demonstrate")
                is_demonstrating = True
                taken_over = duration_s >= takeover_after_s
                time_limit_s = duration_s + DEMONSTRATION_TIME_LIMIT_S
            elif prompt == _POLICY_PROMPT and duration_s >= takeover_after_s:
                self._press_key("\t")
            time.sleep(POLL_PERIOD_S)
            duration_s += time.monotonic() - poll_time
        if not prompt.startswith("Press"):  # else the robot process has exited, and the episode with it
            self._label_episode("s" if succeeded else "f")
        return EpisodeResult(succeeded, duration_s, taken_over, interruption_count)

    def quit_command(self) -> None:
        """Press q and wait for the command to exit, so that its services finish writing."""
        self._cli.press_key("q")
        with contextlib.suppress(ChildProcessError):
            for _ in range(MAX_RECOVERY_COUNT):
                wait_until(lambda: "park" in self._get_prompt() or "fault" in self._get_prompt(), PROMPT_TIMEOUT_S)
                self._press_key("q")
