"""The operator's keys, from the terminal and from any other source, as one stream of presses."""

import contextlib
import math
import os
import queue
import re
import select
import termios
import time
import tty
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from etude_core.config.rig_config import KeyAction
from etude_core.errors import EtudeError

KeySource = Literal["terminal", "pedal", "global", "page"]

DEFAULT_KEY_BINDINGS: dict[KeyAction, str] = {
    "go": "enter",
    "success": "s",
    "failure": "f",
    "discard": "r",
    "undo": "u",
    "hold": "space",
    "takeover": "tab",
    "home": "h",
    "freeze": "l",
    "back": "b",
    "quit": "q",
}
MOTION_ACTIONS = ("go", "takeover")
# A held key repeats after up to two thirds of a second. The same key again within that counts as a repeat.
KEY_REPEAT_WINDOW_S = 0.7
STALL_THRESHOLD_S = 0.7  # between two reads of the keys
INTERLEAVED_REPEAT_WINDOW_S = 0.15  # repeats this close are ignored even with another key between them

# One key's code. An escape sequence is matched whole, so that its last letter is not read as a key.
_KEY_CODE_PATTERN = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|\x1b.?|.", re.DOTALL)
_KEY_NAMES = {"\n": "enter", "\r": "enter", " ": "space", "\t": "tab", "\x1b[5~": "pageup", "\x1b[6~": "pagedown"} | {
    f"\x1b{mode}{letter}": name
    for mode in "[O"
    for letter, name in zip("ABCD", ("up", "down", "right", "left"), strict=True)
}


@dataclass(frozen=True)
class KeyPress:
    """One press, after its key has been mapped to an action."""

    action: str  # a `KeyAction`, or "key NAME" for a terminal key that is bound to none
    source: KeySource


def invert_bindings(table_name: str, bindings: Mapping[KeyAction, str]) -> dict[str, KeyAction]:
    """Return the actions by lowercase key name. Raises `EtudeError` if `keys.TABLE_NAME` binds a key twice."""
    actions: dict[str, KeyAction] = {}
    for action, key in bindings.items():
        first_action = actions.setdefault(key.lower(), action)
        if first_action != action:
            raise EtudeError(f"rig.toml: keys.{table_name} binds {key!r} to both {first_action} and {action}.")
    return actions


class Keyboard:
    """Merges the terminal's keys, without auto-repeats, with the presses in `external_presses`."""

    def __init__(self, binding_overrides: Mapping[KeyAction, str]) -> None:
        self.bindings = DEFAULT_KEY_BINDINGS | {action: key.lower() for action, key in binding_overrides.items()}
        self._actions = invert_bindings("terminal", self.bindings)
        for action, key in self.bindings.items():
            if len(key) != 1 and key not in _KEY_NAMES.values():
                allowed = ", ".join(dict.fromkeys(_KEY_NAMES.values()))
                raise EtudeError(f"rig.toml: keys.terminal.{action} is {key!r}; allowed: one character, {allowed}.")
        self.external_presses: queue.SimpleQueue[KeyPress] = queue.SimpleQueue()  # any thread may add to it
        self.has_terminal = False
        self._last_press_times: dict[str, float] = {}
        self._last_key = ""
        self._last_poll_time = -math.inf

    @contextlib.contextmanager
    def capture_keyboard(self) -> Iterator[None]:
        """Put the terminal in cbreak mode during the block. A background process reads only the other sources."""
        with contextlib.suppress(OSError):
            self.has_terminal = os.tcgetpgrp(0) == os.getpgrp()
        terminal_settings = tty.setcbreak(0) if self.has_terminal else None
        try:
            yield
        finally:
            if terminal_settings:
                with contextlib.suppress(termios.error):  # after a hang-up there is no terminal to restore
                    termios.tcsetattr(0, termios.TCSAFLUSH, terminal_settings)

    def poll_key_presses(self) -> list[KeyPress]:
        """Return the presses from every source since the last call, without blocking."""
        presses = self._read_terminal()
        while not self.external_presses.empty():
            presses.append(self.external_presses.get())
        now = time.monotonic()
        has_stalled = now - self._last_poll_time > STALL_THRESHOLD_S
        self._last_poll_time = now
        # A press that was queued during a stall, or that arrives with a hold, is no permission to move now.
        if has_stalled or any(press.action == "hold" for press in presses):
            return [press for press in presses if press.action not in MOTION_ACTIONS]
        return presses

    def _read_terminal(self) -> list[KeyPress]:
        if not self.has_terminal or not select.select([0], [], [], 0)[0]:
            return []
        data = os.read(0, 1024)
        if not data:
            raise KeyboardInterrupt  # a hang-up, even under nohup
        presses = []
        for code in _KEY_CODE_PATTERN.findall(data.decode(errors="ignore")):
            key = _KEY_NAMES.get(code, code.lower())
            now = time.monotonic()
            repeat_window_s = KEY_REPEAT_WINDOW_S if key == self._last_key else INTERLEAVED_REPEAT_WINDOW_S
            is_repeat = now - self._last_press_times.get(key, -math.inf) < repeat_window_s
            self._last_press_times[key] = now
            self._last_key = key
            if key not in self._actions:
                presses.append(KeyPress(f"key {key}", "terminal"))
            elif not is_repeat:
                presses.append(KeyPress(self._actions[key], "terminal"))
        return presses
