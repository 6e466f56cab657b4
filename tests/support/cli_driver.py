"""Runs the real commands as subprocesses, and drives them as an operator does."""

import contextlib
import fcntl
import json
import math
import os
import pty
import queue
import random
import shlex
import shutil
import subprocess
import sys
import termios
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from selenium import webdriver

from etude.ui.keyboard import KEY_REPEAT_WINDOW_S
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace

DEFAULT_TIMEOUT_S = 45.0


def _make_command(workspace: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "etude", *arguments, "--workspace", str(workspace), "--json"]


def run_etude(workspace: Path, *arguments: str) -> list[dict[str, Any]]:
    """Run a command that needs no keys, and return its JSON lines. Raises `RuntimeError` if it fails."""
    result = subprocess.run(
        _make_command(workspace, *arguments), capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise RuntimeError(result.stderr or result.stdout)
    return [json.loads(line) for line in result.stdout.splitlines()]


def wait_until(condition: Callable[[], object], timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
    """Poll `condition` until it is true. Raises `TimeoutError` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after timeout_s={timeout_s}")
        time.sleep(0.02)


def is_workspace_unlocked(workspace: Path) -> bool:
    """Return whether every process that held the workspace's lock has exited."""
    with contextlib.suppress(EtudeError), Workspace(workspace).acquire_lock():
        return True
    return False


def start_chromium() -> webdriver.Chrome:
    """Start headless Chromium with its background networking disabled."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    offline_flags = (
        "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    )
    for flag in f"--headless --disable-gpu --window-size=1150,1250 {offline_flags}".split():
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver"))


class EmulatorProcess:
    """A running `etude emulate`. Calling it sends one stdin command and returns the reply."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.ports = self._read_reply()

    def _read_reply(self) -> dict[str, Any]:
        assert self._process.stdout
        return json.loads(self._process.stdout.readline())

    def __call__(self, line: str) -> dict[str, Any]:
        """Send the stdin command `line` and return its reply. Raises `RuntimeError` for an error reply."""
        print(line, file=self._process.stdin, flush=True)
        if "error" in (reply := self._read_reply()):
            raise RuntimeError(reply["error"])
        return reply

    def run_motion_command(self, command: str) -> dict[str, Any]:
        """Send a command that moves the arms, wait until the motion ends, and return the status."""
        self(command)
        wait_until(lambda: not self("status")["demonstrating"])
        return self("status")


@contextlib.contextmanager
def start_emulator(
    workspace: Path, image_size: tuple[int, int] = (320, 240), kind: str = "koch", *options: str
) -> Iterator[EmulatorProcess]:
    """Run the emulator of `kind`, after creating the workspace if it has no `rig.toml`."""
    if not (workspace / "rig.toml").exists():
        run_etude(workspace, "init", f"{kind}-emulated")
        text = (workspace / "rig.toml").read_text().replace("width = 320", f"width = {image_size[0]}")
        (workspace / "rig.toml").write_text(text.replace("height = 240", f"height = {image_size[1]}"))
    command = _make_command(workspace, "emulate", kind, "--size", *map(str, image_size), *options)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield EmulatorProcess(process)
        finally:
            process.terminate()


class HostProcess:
    """`etude serve`, on four free ports."""

    def __init__(self, root: Path, address: str = "127.0.0.1", command_prefix: Sequence[str] = ()) -> None:
        self.root = root
        port = random.randrange(20_000, 30_000, 4)  # below the ephemeral port range
        self._command = [*command_prefix, *_make_command(root, "serve", "--host", address, "--port", str(port))]
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True)
        assert self.process.stdout
        self.pair_arguments = shlex.split(json.loads(self.process.stdout.readline())["pair"])[1:]

    def restart(self) -> None:
        """Stop the host, and start it again on the same ports."""
        self.close()
        wait_until(lambda: is_workspace_unlocked(self.root))
        self._start()

    def close(self) -> None:
        """Terminate the host, and wait until it exits."""
        self.process.terminate()
        self.process.communicate()


class CliDriver:
    """A running command with a pseudo-terminal for its keys. Each event has its arrival time under `heard`."""

    def __init__(self, workspace: Path, *arguments: str, environment: dict[str, str] | None = None) -> None:
        self.keyboard_fd, terminal_fd = pty.openpty()
        self.process = subprocess.Popen(
            _make_command(workspace, *arguments),
            stdin=terminal_fd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={name: value for name, value in os.environ.items() if "DISPLAY" not in name} | (environment or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(terminal_fd)
        self.events: list[dict[str, Any]] = []
        self._incoming: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._press_times: dict[str, float] = {}
        threading.Thread(target=self._read_output, daemon=True).start()

    def __enter__(self) -> CliDriver:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        with contextlib.suppress(OSError):
            os.close(self.keyboard_fd)

    def _read_output(self) -> None:
        assert self.process.stdout
        with self.process.stdout:
            for line in self.process.stdout:
                fields = json.loads(line) if line.startswith("{") else {"event": "error", "text": line}
                self._incoming.put(fields | {"heard": time.monotonic()})
        self._incoming.put({"event": "exit"})

    def wait_for_event(self, event: str, text: str = "") -> dict[str, Any]:
        """Return the next event of the kind `event` whose text contains `text`."""
        deadline = time.monotonic() + DEFAULT_TIMEOUT_S
        with contextlib.suppress(queue.Empty):
            while not self.events or self.events[-1]["event"] != "exit":
                self.events.append(line := self._incoming.get(timeout=max(0, deadline - time.monotonic())))
                if line["event"] == event and text in line.get("text", ""):
                    return line
        raise RuntimeError(
            f"No {event} {text!r} after {[line['text'] for line in self.events if 'text' in line][-12:]}"
        )

    def fetch_page_state(self) -> dict[str, Any]:
        """Return the JSON that the web page polls. The `page` event must already have been read."""
        url = next(event["url"] for event in self.events if event["event"] == "page")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}state") as response:
            return json.load(response)

    def wait_for_steps(self, step_count: int) -> None:
        """Wait until the running episode has advanced by `step_count` robot steps."""

        def read_step() -> int:
            return int(self.fetch_page_state()["arm"].rpartition("step ")[2])

        final_step = read_step() + step_count
        wait_until(lambda: read_step() >= final_step)

    def drain_events(self) -> list[dict[str, Any]]:
        """Return every event so far, without waiting."""
        while not self._incoming.empty():
            self.events.append(self._incoming.get())
        return self.events

    def press_key(self, key: str, held: bool = False) -> float:
        """Type `key`, and return the monotonic time. Unless `held`, first wait out the auto-repeat window."""
        if key in self._press_times and not held:
            time.sleep(max(0, self._press_times[key] + KEY_REPEAT_WINDOW_S + 0.2 - time.monotonic()))
        self._press_times[key] = time.monotonic()
        os.write(self.keyboard_fd, key.encode())
        return self._press_times[key]

    def confirm_prompt(self, prompt: str) -> float:
        """Wait for a prompt that contains `prompt`, press Enter, and return the time of the press."""
        self.wait_for_event("prompt", prompt)
        return self.press_key("\n")

    def teach_home_pose(self, rig: EmulatorProcess) -> None:
        """At the prompt to start teleoperation, move to the emulator's ready pose and store it as home."""
        self.press_key("\n")
        rig.run_motion_command("ready")

        def has_follower_arrived() -> bool:
            status = rig("status")
            return math.dist(status["left_leader"]["angles"], status["left_follower"]["angles"]) < 2

        wait_until(has_follower_arrived)
        time.sleep(0.2)  # for a robot status with the final pose to reach the console
        self.press_key("h")
        self.wait_for_event("key", "now home")
