"""Starts, checks and stops the service processes."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from etude.services.console_log import open_console_log
from etude.sync.client import SyncClient
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import ServiceRole
from etude_core.transport.pairing import HostAddress, Pairing
from etude_core.transport.service import KNOWN_ERROR_EXIT_CODE, Device, LaunchConfig, RobotOptions

SERVER_MODULES: dict[ServiceRole, str] = {
    "policy": "etude_policy",
    "reward": "etude_reward",
    "learner": "etude_learner",
}
SERVICE_NAMES: dict[ServiceRole, str] = {
    "robot": "robot",
    "policy": "policy server",
    "reward": "reward server",
    "learner": "learner",
}
# Control ticks have the highest priority, and then action chunks.
NICENESS: dict[ServiceRole, int] = {"robot": 0, "policy": 3, "reward": 10, "learner": 12}
STOP_TIMEOUT_S = 10.0
MAX_SOCKET_DIRECTORY_BYTES = 90  # a Unix socket's whole path must fit in 103 bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceProcesses:
    """The local service processes of one command, by role."""

    launch_config: LaunchConfig
    modules: Mapping[ServiceRole, str]
    lock_fd: int  # of the workspace's lock, which the services inherit
    sync_client: SyncClient | None
    processes: dict[ServiceRole, subprocess.Popen[bytes]] = field(default_factory=dict)

    def get_log_path(self, role: ServiceRole) -> Path:
        """Return the file that receives the standard output and error of `role`."""
        return self.launch_config.workspace.log_directory / f"{role}.log"

    def start_service(self, role: ServiceRole) -> None:
        """Start the process of `role`, after stopping any earlier one."""
        if role in self.processes:
            self.stop_service(role)
        # The networks are small: threads within a process would only take cores from the other processes.
        environment = {
            "OMP_NUM_THREADS": "1",
            "OPENCV_FOR_THREADS_NUM": "1",
            "TMPDIR": self.launch_config.socket_directory,
        }
        with self.get_log_path(role).open("ab") as log_file:
            self.processes[role] = subprocess.Popen(
                [sys.executable, "-P", "-m", self.modules[role], msgspec.json.encode(self.launch_config).decode()],
                stdin=subprocess.PIPE,  # closes if this process is killed, and that stops the service
                stdout=log_file,
                stderr=log_file,
                env=os.environ | environment,
                pass_fds=[self.lock_fd],
                process_group=0,  # Ctrl-C reaches the console alone, which stops them in order
            )
        os.setpriority(os.PRIO_PROCESS, self.processes[role].pid, min(19, os.nice(0) + NICENESS[role]))
        logger.info("Started service %s with pid %d", role, self.processes[role].pid)

    def stop_service(self, role: ServiceRole) -> None:
        """Terminate the process of `role`, and kill it if it has not exited after `STOP_TIMEOUT_S`."""
        process = self.processes[role]
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.stdin:
            process.stdin.close()

    def read_exit_reason(self, role: ServiceRole) -> str | None:
        """Return the last log line of `role` if it exited with an `EtudeError`, and otherwise None."""
        if self.processes[role].poll() != KNOWN_ERROR_EXIT_CODE:
            return None
        return "".join(self.get_log_path(role).read_text(errors="replace").splitlines()[-1:])

    def check_processes(self, restartable_roles: Container[ServiceRole] = ()) -> None:
        """Raise `EtudeError` if a service that is not in `restartable_roles` has exited."""
        for role, process in self.processes.items():
            if role not in restartable_roles and process.poll() is not None:
                raise EtudeError(
                    self.read_exit_reason(role)
                    or f"The {SERVICE_NAMES[role]} died with status {process.returncode}; "
                    f"its log is {self.get_log_path(role)}. "
                    "Run the same command to carry on."
                )


@contextlib.contextmanager
def launch_services(
    workspace: Workspace,
    device: Device,
    modules: Mapping[ServiceRole, str],
    listen_address: HostAddress | None = None,
    allow_remote: bool = False,
    robot_options: RobotOptions | None = None,
) -> Iterator[ServiceProcesses]:
    """Lock the workspace and run a module for each role. On exit, the robot stops first.

    If `allow_remote` and the workspace is paired, the host's servers are used in place of local ones.
    """
    with workspace.acquire_lock() as lock_fd, contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        socket_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True))
        if len(os.fsencode(socket_directory)) > MAX_SOCKET_DIRECTORY_BYTES:
            temporary_root = Path(socket_directory).parent
            raise EtudeError(f"{temporary_root} is too long a path for sockets; set TMPDIR to a shorter one.")
        pairing = Pairing.load(workspace.root) if allow_remote and modules.keys() - {"robot"} else None
        sync_client = SyncClient(workspace.root, pairing) if pairing else None
        if sync_client:
            sync_client.run_initial_sync()
            stack.enter_context(sync_client.start_background_sync())
        launch_config = LaunchConfig(
            root=str(workspace.root),
            socket_directory=socket_directory,
            device=device,
            roles=tuple(modules),
            paired=bool(pairing),
            listen_address=listen_address,
            robot_options=robot_options or RobotOptions(),
        )
        services = ServiceProcesses(launch_config, modules, lock_fd, sync_client)
        stack.enter_context(open_console_log(workspace))
        try:
            for role in sorted(modules, key=lambda role: role == "robot"):
                if role == "robot" or not pairing:
                    services.start_service(role)
                    stack.callback(services.stop_service, role)
            yield services
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not interrupt the shutdown
