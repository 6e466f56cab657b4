"""Publishes the frames of a scene's cameras over local ZeroMQ sockets, from a rendering thread."""

import contextlib
import threading
import time
from collections import deque
from pathlib import Path

import mujoco
import numpy as np
import zmq

from etude_robot.cameras.emulated import FRAME_HEADER
from etude_robot.control.clocks import RealTimeClock
from etude_robot.emulators.common.lighting import sample_lighting
from etude_robot.emulators.common.rendering import NOISE_OFFSET_COUNT, SceneRenderer

FPS = 30


class SceneCameras:
    """Renders only the cameras that have a subscriber."""

    def __init__(self, model: mujoco.MjModel, directory: Path) -> None:
        self.model = model
        self.names = [model.camera(index).name for index in range(model.ncam)]
        self.latency_s = 0.0  # by which a frame's content is older than its timestamp
        self.frozen_cameras: set[str] = set()
        self.board_pose = np.array([0, 0, -1.0, 1, 0, 0, 0])  # position in m and quaternion of the ChArUco board
        self.physics_states: deque[tuple[float, np.ndarray]] = deque(maxlen=200)  # monotonic time and qpos
        self.socket_paths = {name: str(directory / name) for name in self.names}
        self.ready = threading.Event()
        self.thread = threading.Thread(target=self._run_render_loop, daemon=True)
        self._stop_requested = threading.Event()
        self._lighting_range = "training"
        self._lighting_seed = 0
        self.select_lighting()

    def select_lighting(self, range_name: str | None = None, seed: int | None = None) -> None:
        """Sample the lighting again. An argument that is None keeps its previous value."""
        if range_name is not None:
            self._lighting_range = range_name
        if seed is not None:
            self._lighting_seed = seed
        self._lighting = sample_lighting(self._lighting_range, self._lighting_seed, len(self.names))

    def close(self) -> None:
        self._stop_requested.set()
        self.thread.join()

    def _get_delayed_state(self) -> tuple[float, np.ndarray]:
        """Return the time and qpos of the newest physics state that is at least `latency_s` old."""
        states = self.physics_states.copy()
        cutoff_time = time.monotonic() - self.latency_s
        return next((state for state in reversed(states) if state[0] <= cutoff_time), states[0])

    def _run_render_loop(self) -> None:
        with contextlib.ExitStack() as stack:
            renderer = stack.enter_context(contextlib.closing(SceneRenderer(self.model)))
            sockets: dict[str, zmq.Socket[bytes]] = {}
            for name, path in self.socket_paths.items():
                sockets[name] = zmq.Context.instance().socket(zmq.XPUB)
                stack.callback(sockets[name].close, 0)
                sockets[name].setsockopt(zmq.SNDHWM, 2)
                sockets[name].bind(f"ipc://{path}")
            # The first render compiles shaders, and must not delay a subscriber's first frame.
            renderer.set_state(self._get_delayed_state()[1], self._lighting, self.board_pose)
            images = {name: renderer.render_image(name, noise_offset=0) for name in self.names}
            has_subscriber = dict.fromkeys(self.names, False)
            self.ready.set()
            clock = RealTimeClock(FPS)
            rng = np.random.default_rng(0)
            while not self._stop_requested.is_set():
                state_time, qpos = self._get_delayed_state()
                renderer.set_state(qpos, self._lighting, self.board_pose)
                header = FRAME_HEADER.pack(state_time + self.latency_s, *renderer.image_shape[:2])
                for name, socket in sockets.items():
                    while socket.poll(0):  # XPUB reports the first subscription as 1 and the last unsubscription as 0
                        has_subscriber[name] = socket.recv()[:1] == b"\x01"
                    if not has_subscriber[name]:
                        continue
                    if name not in self.frozen_cameras:
                        images[name] = renderer.render_image(name, noise_offset=int(rng.integers(NOISE_OFFSET_COUNT)))
                    socket.send(header + images[name].tobytes())
                clock.advance_tick()
