"""Runs a user's class in a child process, which isolates Etude from its crashes, hangs and dependencies."""

import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from etude_core.errors import EtudeError
from etude_core.plugins import worker

START_TIMEOUT_S = 120.0  # covers imports and loading weights
MAX_ERROR_CHARACTERS = 300


class PluginSpec(Struct, frozen=True):
    """A plugin class and the Python that runs it."""

    source: str  # FILE.py:Class or module:Class
    python: str = ""  # an executable; empty for Etude's own


def is_class_reference(text: str) -> bool:
    """Return whether `text` has the form FILE.py:Class or module:Class."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[A-Za-z_]\w*", text) is not None


def resolve_class_reference(class_reference: str, workspace: Path) -> str:
    """Resolve the file of a FILE.py:Class reference.

    The path of a file inside `workspace` is made relative to it, so that the workspace can be moved.
    """
    module, _, name = class_reference.rpartition(":")
    if not module.endswith(".py"):
        return class_reference
    if not (path := Path(module).expanduser().resolve()).is_file():
        raise EtudeError(f"{module} does not exist.")
    return f"{path.relative_to(workspace) if path.is_relative_to(workspace) else path}:{name}"


def resolve_python_executable(executable: str) -> str:
    """Return the absolute path of `executable`, or "" if it is empty.

    Symbolic links are not resolved, since a virtual environment's Python is one.
    """
    resolved = executable and shutil.which(Path(executable).expanduser())
    if resolved is None:
        raise EtudeError(f"--python {executable} is not a program.")
    return resolved and str(Path(resolved).absolute())


class PluginProcess:
    """A plugin instance in a child process, called synchronously over a socket pair."""

    def __init__(
        self,
        display_name: str,
        class_reference: str,
        options: Mapping[str, object],
        python: str,
        working_directory: Path,
    ) -> None:
        """Construct `class_reference` (FILE.py:Class or module:Class) with the keyword arguments `options`.

        The child runs in `working_directory` under `python`, or Etude's own Python if that is empty. `display_name`
        starts each error message.
        """
        self._display_name = display_name
        self._connection, child_connection = socket.socketpair()
        with child_connection:
            command = [
                str(Path(python or sys.executable).expanduser()),
                worker.__file__,
                str(child_connection.fileno()),
            ]
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    pass_fds=[child_connection.fileno()],
                    cwd=working_directory,
                )
            except OSError as error:
                self._connection.close()
                raise EtudeError(f"{display_name} cannot start: {command[0]}: {error.strerror}.") from error
        try:
            self.call("", class_reference, dict(options), timeout_s=START_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        """Whether the child process is running."""
        return self._process.poll() is None

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """Call `method` with JSON values or numeric arrays, and return its result.

        A plugin that does not reply within `timeout_s` is killed, so that it cannot act on the request later.
        """
        try:
            self._connection.settimeout(timeout_s)
            worker.send(self._connection, [method, arguments])
            reply = worker.receive(self._connection)
        except (EOFError, OSError) as error:
            self._process.kill()
            self._process.wait()
            failure = f"gave no answer within {timeout_s:g} s" if isinstance(error, TimeoutError) else "has died"
            raise EtudeError(f"{self._display_name} {failure}.") from error
        if "error" in reply:
            reason = " ".join(reply["error"].split())[:MAX_ERROR_CHARACTERS].rstrip(".")
            raise EtudeError(f"{self._display_name} failed with {reason}.")
        return reply["value"]

    def close(self) -> None:
        """Close the connection, and kill the child if it does not exit within `worker.SHUTDOWN_TIMEOUT_S`."""
        self._connection.close()
        try:
            self._process.wait(worker.SHUTDOWN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
