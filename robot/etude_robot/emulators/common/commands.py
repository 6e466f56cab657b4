"""Parses and dispatches the commands that an emulator reads from standard input."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etude_core.errors import EtudeError
from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.lighting import LIGHTING_RANGES

ReplyCallback = Callable[[Mapping[str, object]], None]


def parse_choice(text: str, choices: Iterable[str]) -> str:
    """Return `text`, or raise `EtudeError` if it is not in `choices`."""
    if text not in choices:
        raise EtudeError(f"{text!r} is not one of {', '.join(choices)}")
    return text


def parse_number(text: str, low: float, high: float) -> float:
    """Return `text` as a number, or raise `EtudeError` if it is not one in [low, high]."""
    try:
        if low <= float(text) <= high:
            return float(text)
    except ValueError:
        pass
    raise EtudeError(f"{text!r} is not a number from {low:g} to {high:g}")


_COMMAND_REGISTRY: dict[Callable[..., object], tuple[str, str]] = {}  # by method: the command's name and help text


def stdin_command[Method: Callable[..., object]](name: str, help_text: str) -> Callable[[Method], Method]:
    """Register a method of a `CommandInterpreter` as the command `name`. `help_text` is "ARGUMENTS: description"."""

    def register_method(method: Method) -> Method:
        _COMMAND_REGISTRY[method] = name, help_text
        return method

    return register_method


class CommandInterpreter:
    """Runs the methods that `stdin_command` has registered."""

    def __init__(self, cameras: SceneCameras) -> None:
        self._cameras = cameras

    def __call__(self, line: str) -> dict[str, object]:
        """Run the command `line` and return its reply, which has either `done` or `error`."""
        name, *arguments = line.lower().split()
        try:
            commands = self._get_commands()
            command, help_text = commands[parse_choice(name, commands)]
            try:
                inspect.signature(command).bind(self, *arguments)
            except TypeError:
                raise EtudeError(f"usage: {name} {help_text}") from None
            return {"done": name, **(command(self, *arguments) or {})}
        except EtudeError as error:
            return {"error": str(error)}

    def _get_commands(self) -> dict[str, tuple[Callable[..., Any], str]]:
        """Return each command's unbound method and help text by its name, with those of base classes first."""
        members = [member for cls in reversed(type(self).__mro__) for member in vars(cls).values()]
        return {name: (method, text) for method, (name, text) in _COMMAND_REGISTRY.items() if method in members}

    @stdin_command("help", ": list the commands")
    def list_commands(self) -> dict[str, object]:
        return {name: help_text for name, (_, help_text) in self._get_commands().items()}

    @stdin_command("light", "training|other|constant: select the range from which `task` samples the lighting")
    def select_lighting_range(self, range_name: str) -> None:
        self._cameras.select_lighting(range_name=parse_choice(range_name, LIGHTING_RANGES))

    @stdin_command("freeze", "CAMERA: repeat its last frame")
    def freeze_camera(self, camera: str) -> None:
        self._cameras.frozen_cameras.add(parse_choice(camera, self._cameras.names))

    @stdin_command("thaw", "CAMERA: undo freeze")
    def unfreeze_camera(self, camera: str) -> None:
        self._cameras.frozen_cameras.discard(parse_choice(camera, self._cameras.names))

    @stdin_command("bump", "CAMERA MILLIMETRES: shift a camera to the left")
    def shift_camera(self, camera: str, distance_mm: str) -> None:
        position = self._cameras.model.camera(parse_choice(camera, self._cameras.names)).pos
        position[1] += parse_number(distance_mm, -200, 200) / 1000


class StdinCommandReader:
    def __init__(self, commands: CommandInterpreter, emit_reply: ReplyCallback) -> None:
        self.file_descriptors = [0]  # to select on; empty after end of file
        self._commands = commands
        self._emit_reply = emit_reply
        self._partial_line = b""

    def read_commands(self) -> None:
        """Read the available input, and run and answer each complete line."""
        chunk = os.read(0, 4096)
        self.file_descriptors = self.file_descriptors if chunk else []
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in filter(str.strip, (line.decode(errors="replace") for line in lines)):
            self._emit_reply(self._commands(line))
