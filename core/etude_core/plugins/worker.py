"""Runs one plugin class in a child process, and calls its methods for Etude.

This file may run in another Python environment, so it imports only the standard library and numpy.
"""

import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

_LENGTH_PREFIX = struct.Struct("<I")
SHUTDOWN_TIMEOUT_S = 3.0  # for the plugin to close after the parent disconnects


def send(connection: socket.socket, value: object) -> None:
    """Send `value` as length-prefixed JSON, followed by the raw bytes of each array in it."""
    arrays = []

    def extract_array(item: Any) -> object:
        array = np.asarray(item)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{type(item).__name__} is neither JSON nor an array of numbers")
        if not array.ndim:
            return array.item()
        arrays.append(array.tobytes())
        return {"__array__": array.dtype.str, "shape": array.shape}

    header = json.dumps(value, default=extract_array).encode()
    connection.sendall(b"".join([_LENGTH_PREFIX.pack(len(header)), header, *arrays]))


def _read_exactly(connection: socket.socket, byte_count: int) -> bytearray:
    remaining = memoryview(content := bytearray(byte_count))
    while len(remaining):
        if not (received_count := connection.recv_into(remaining)):
            raise EOFError
        remaining = remaining[received_count:]
    return content


def receive(connection: socket.socket) -> Any:
    """Receive one value that `send` wrote. Raise `EOFError` if the peer has disconnected."""

    def read_array(fields: dict[str, Any]) -> object:
        if "__array__" not in fields:
            return fields
        dtype = np.dtype(fields["__array__"])
        return np.frombuffer(_read_exactly(connection, dtype.itemsize * int(np.prod(fields["shape"]))), dtype).reshape(
            fields["shape"]
        )

    return json.loads(
        _read_exactly(connection, _LENGTH_PREFIX.unpack(_read_exactly(connection, _LENGTH_PREFIX.size))[0]),
        object_hook=read_array,
    )


def _instantiate_plugin(class_reference: str, options: dict[str, Any]) -> Any:
    module, _, name = class_reference.rpartition(":")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).resolve(strict=True).parent))
        module = Path(module).stem
    return getattr(importlib.import_module(module), name)(**options)


def _exit_after_disconnect(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os._exit(1)


def main() -> None:
    del sys.path[0]  # Etude's modules must not shadow the plugin's
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Etude stops its processes in order
    connection = socket.socket(fileno=int(sys.argv[1]))
    plugin = None
    threading.Thread(target=_exit_after_disconnect, args=(connection,), daemon=True).start()
    try:
        while True:
            method, arguments = receive(connection)
            try:
                if plugin is None:
                    plugin = _instantiate_plugin(*arguments)
                    value = None
                else:
                    value = getattr(plugin, method)(*arguments)
                send(connection, {"value": value})
            except Exception as error:
                traceback.print_exc()
                send(connection, {"error": f"{type(error).__name__}: {error}"})
    except (EOFError, OSError):
        getattr(plugin, "close", lambda: None)()


if __name__ == "__main__":
    main()
