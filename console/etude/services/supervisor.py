"""Inspects the local service processes, and restarts servers that have exited."""

import logging
import time
from collections import Counter

import psutil

from etude.services.launcher import ServiceProcesses
from etude_core.transport.messages import HealthReport, ServiceHealth, ServiceRole

STABLE_UPTIME_S = 60.0  # a server that exits after this uptime is restarted immediately
INITIAL_RESTART_DELAY_S = 0.25  # otherwise the delay doubles with each consecutive early exit
MAX_RESTART_DELAY_S = 30.0

logger = logging.getLogger(__name__)


class ProcessSupervisor:
    """Restarts servers with exponential backoff. `restart_counts` holds the number of exits by role."""

    def __init__(self, services: ServiceProcesses) -> None:
        self.restart_counts: Counter[ServiceRole] = Counter()
        self._services = services
        self._backoff_delays_s: dict[ServiceRole, float] = {}
        self._last_restart_times: dict[ServiceRole, float] = {}
        self._next_restart_times: dict[ServiceRole, float] = {}

    def restart_exited_services(self) -> None:
        """Restart each exited server whose delay has passed.

        The robot process is excluded: its start enables the arm, so it waits for the operator.
        """
        now = time.monotonic()
        for role, process in self._services.processes.items():
            if role == "robot" or process.poll() is None:
                continue
            if role not in self._next_restart_times:
                self.restart_counts[role] += 1
                delay_s = self._backoff_delays_s[role] = self._compute_restart_delay(role, now)
                self._next_restart_times[role] = now + delay_s
                logger.info("Service %s exited with status %s; restarting in %g s", role, process.returncode, delay_s)
            if now >= self._next_restart_times[role]:
                try:
                    self._services.start_service(role)
                except OSError:  # such as a disk too full for its log
                    continue
                self._last_restart_times[role] = now
                del self._next_restart_times[role]

    def get_health(self) -> HealthReport:
        """Return the state, memory use and restart count of each local service."""
        services = {role: self._inspect_process(role) for role in self._services.processes}
        return HealthReport(services, dict(self.restart_counts))

    def _compute_restart_delay(self, role: ServiceRole, now: float) -> float:
        if role not in self._last_restart_times or now >= self._last_restart_times[role] + STABLE_UPTIME_S:
            return 0.0
        return min(MAX_RESTART_DELAY_S, 2 * self._backoff_delays_s[role] or INITIAL_RESTART_DELAY_S)

    def _inspect_process(self, role: ServiceRole) -> ServiceHealth:
        process = self._services.processes[role]
        if process.poll() is not None:
            return ServiceHealth("exited")
        process_info = psutil.Process(process.pid)
        if process_info.status() == psutil.STATUS_STOPPED:
            return ServiceHealth("paused")
        return ServiceHealth("running", memory_bytes=process_info.memory_info().rss)
