"""An emulator's camera: raw frames over a local ZeroMQ socket."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zmq

from etude_core.errors import EtudeError
from etude_robot.interfaces import Frame

FRAME_HEADER = struct.Struct("<dII")  # monotonic time, height, width


def stream_frames(path: Path) -> Iterator[Frame | None]:
    """Yield each frame published on the socket at `path`, or None after 100 ms without one."""
    if not path.exists():
        raise EtudeError(f"is not at {path}; start `etude emulate`")
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.SUB)
    with socket:
        socket.setsockopt(zmq.CONFLATE, 1)
        socket.subscribe(b"")
        socket.connect(f"ipc://{path.resolve()}")
        while True:
            if not socket.poll(100):
                yield None
                continue
            data = socket.recv(copy=False).buffer
            capture_time, height, width = FRAME_HEADER.unpack_from(data)
            yield Frame(np.frombuffer(data, np.uint8, offset=FRAME_HEADER.size).reshape(height, width, 3), capture_time)
