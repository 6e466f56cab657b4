"""Two network namespaces joined by a link with delay and packet loss. It needs `unshare`, but not root."""

import contextlib
import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

from tests.support.cli_driver import wait_until

LOCAL_ADDRESS = "10.77.0.1"
REMOTE_ADDRESS = "10.77.0.2"
_IN_NAMESPACE_ENV_VAR = "ETUDE_BENCHMARK_NAMESPACE"
_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADERS = 0x1001


def enter_namespaces() -> None:
    """Re-execute this program in new network and mount namespaces, from which no outside host is reachable."""
    if _IN_NAMESPACE_ENV_VAR not in os.environ:
        unshare = ["unshare", "--map-root-user", "--mount", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", unshare, os.environ | {_IN_NAMESPACE_ENV_VAR: "1"})


def _open_tun_device(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADERS))
    return descriptor


class EmulatedNetwork:
    """A link to the network namespace of `remote_pid`. Its delay and loss can be changed at any time."""

    def __init__(self, remote_pid: int) -> None:
        self.round_trip_delay_s = 0.0
        self.loss_probability = 0.0  # per packet, in each direction
        # Prepend this to a command to run it in the remote namespace.
        self.remote_command_prefix = ["nsenter", f"--target={remote_pid}", "--net"]
        descriptors = _open_tun_device("near"), _open_tun_device("far")
        subprocess.run(["ip", "link", "set", "far", "netns", str(remote_pid)], check=True)
        for prefix, name, address in (([], "near", LOCAL_ADDRESS), (self.remote_command_prefix, "far", REMOTE_ADDRESS)):
            lines = f"link set lo up\naddress add {address}/24 dev {name}\nlink set {name} up\n"
            subprocess.run([*prefix, "ip", "-batch", "-"], input=lines.encode(), check=True)
        for source, sink in (descriptors, descriptors[::-1]):
            threading.Thread(target=self._forward_packets, args=(source, sink), daemon=True).start()

    def _forward_packets(self, source: int, sink: int) -> None:
        in_flight = deque[tuple[float, bytes]]()
        rng = random.Random(source)
        with contextlib.suppress(OSError):
            while True:
                if select.select([source], [], [], max(0, in_flight[0][0] - time.monotonic()) if in_flight else None)[
                    0
                ]:
                    packet = os.read(source, 2**16)
                    if rng.random() >= self.loss_probability:
                        in_flight.append((time.monotonic() + self.round_trip_delay_s / 2, packet))
                while in_flight and in_flight[0][0] <= time.monotonic():
                    os.write(sink, in_flight.popleft()[1])


@contextlib.contextmanager
def start_emulated_network() -> Iterator[EmulatedNetwork]:
    """Create the remote namespace and yield the link to it."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as remote_process:
        wait_until(lambda: os.stat(f"/proc/{remote_process.pid}/ns/net").st_ino != os.stat("/proc/self/ns/net").st_ino)  # noqa: PTH116
        yield EmulatedNetwork(remote_process.pid)
