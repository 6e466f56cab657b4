"""Foot pedals and global hotkeys. Both are disabled unless `rig.toml` binds them."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.ui.keyboard import KEY_REPEAT_WINDOW_S, KeyPress, invert_bindings
from etude_core.config.rig_config import KeySettings
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace

DEBOUNCE_INTERVAL_S = 0.15
EV_KEY = 1  # the Linux input event type of keys
KEY_DOWN = 1  # its value for a press; 0 is a release, and 2 an auto-repeat


def _make_import_error(package: str, error: Exception) -> EtudeError:
    return EtudeError(f"{package} cannot be used ({str(error).splitlines()[0]}); install Etude's `keys` extra.")


def read_pedal_events(
    events: Iterator[Any], actions_by_code: dict[int, str], on_key_press: Callable[[KeyPress], None]
) -> None:
    """Call `on_key_press` for each debounced press in the Linux input `events`, until the device is lost.

    Losing the pedal sends a hold, since the operator can no longer hold the arm with it.
    """
    last_press_times = dict.fromkeys(actions_by_code, -DEBOUNCE_INTERVAL_S)
    with contextlib.suppress(OSError, ValueError):
        for event in events:
            if (event.type, event.value) == (EV_KEY, KEY_DOWN) and event.code in actions_by_code:
                if event.timestamp() - last_press_times[event.code] > DEBOUNCE_INTERVAL_S:
                    on_key_press(KeyPress(actions_by_code[event.code], "pedal"))
                last_press_times[event.code] = event.timestamp()
    on_key_press(KeyPress("hold", "pedal"))


@contextlib.contextmanager
def _open_pedal(path: Path, settings: KeySettings, on_key_press: Callable[[KeyPress], None]) -> Iterator[None]:
    try:
        import evdev
    except ImportError as error:
        raise _make_import_error("evdev", error) from error
    actions_by_code: dict[int, str] = {}
    for key, action in invert_bindings("pedal", settings.pedal).items():
        if key.upper() not in evdev.ecodes.ecodes:
            raise EtudeError(f"rig.toml: keys.pedal.{action} is {key!r}; allowed: a Linux key name such as KEY_A.")
        actions_by_code[evdev.ecodes.ecodes[key.upper()]] = action
    try:
        device = evdev.InputDevice(str(path))
        device.grab()  # or the pedal would also type into the terminal
    except OSError as error:
        raise EtudeError(f"The pedal {path} cannot be opened ({error.strerror}); join the input group.") from error
    threading.Thread(
        target=read_pedal_events, args=(device.read_loop(), actions_by_code, on_key_press), daemon=True
    ).start()
    with contextlib.closing(device):
        yield


@contextlib.contextmanager
def _open_global_hotkeys(settings: KeySettings, on_key_press: Callable[[KeyPress], None]) -> Iterator[None]:
    try:
        from pynput import keyboard
    except ImportError as error:
        raise _make_import_error("pynput, which needs an X display,", error) from error
    actions = invert_bindings("global", settings.global_hotkeys)
    last_press_times: dict[str, float] = {}
    for key, action in actions.items():
        if len(key) != 1 and key not in keyboard.Key.__members__:
            raise EtudeError(
                f"rig.toml: keys.global.{action} is {key!r}; allowed: one character, or a name such as f9."
            )

    def handle_press(key: Any) -> None:
        name = (getattr(key, "name", None) or getattr(key, "char", None) or "").lower()
        now = time.monotonic()
        if name in actions:
            if now - last_press_times.get(name, -KEY_REPEAT_WINDOW_S) > KEY_REPEAT_WINDOW_S:
                on_key_press(KeyPress(actions[name], "global"))
            last_press_times[name] = now

    with keyboard.Listener(on_press=handle_press):
        yield


@contextlib.contextmanager
def open_input_devices(
    workspace: Workspace, settings: KeySettings, on_key_press: Callable[[KeyPress], None]
) -> Iterator[None]:
    """Open the devices that `settings` binds. Their threads call `on_key_press` during the block."""
    with contextlib.ExitStack() as stack:
        if settings.pedal_device:
            stack.enter_context(_open_pedal(workspace.resolve_path(settings.pedal_device), settings, on_key_press))
        if settings.global_hotkeys:
            stack.enter_context(_open_global_hotkeys(settings, on_key_press))
        yield
