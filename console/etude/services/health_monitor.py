"""Polls the health of the local and remote services, and reports changes to the operator."""

import logging
import time

from etude.services.launcher import SERVICE_NAMES, ServiceProcesses
from etude.services.rpc_clients import ServiceClients
from etude.services.supervisor import ProcessSupervisor
from etude.ui.state import UiState
from etude_core.transport.messages import HealthReport, HealthRequest, Message, ServiceHealth, ServiceRole

POLL_INTERVAL_S = 0.25
HOST_TIMEOUT_S = 1.1  # without a reply, after which the host counts as unreachable

logger = logging.getLogger(__name__)


class HealthMonitor:
    """Keeps `ui_state.service_health` current, and restarts exited servers once `clients` allows that."""

    def __init__(self, services: ServiceProcesses, clients: ServiceClients, ui_state: UiState) -> None:
        self._supervisor = ProcessSupervisor(services)
        self._clients = clients
        self._ui_state = ui_state
        self._sync_client = services.sync_client
        self._remote_roles = [role for role in services.launch_config.roles if role not in services.processes]
        self._restart_counts: dict[ServiceRole, int] = {}
        self._next_poll_time = 0.0
        self._pending_request_time: float | None = None  # of a `HealthRequest` that the host has not answered
        self._sync_error = ""

    def poll_health(self) -> None:
        """Check the services, unless they were checked within `POLL_INTERVAL_S`. This does not block."""
        now = time.monotonic()
        if now < self._next_poll_time:
            return
        self._next_poll_time = now + POLL_INTERVAL_S
        if self._clients.restartable_roles:
            self._supervisor.restart_exited_services()
        self._apply_report(self._supervisor.get_health())
        self._poll_host(now)
        if self._sync_client and self._sync_error != (sync_error := self._sync_client.error_message):
            self._sync_error = sync_error
            if sync_error and not self._is_host_unreachable:
                self._alert_operator(f"Episodes wait here, since they cannot be delivered: {sync_error}")

    @property
    def _is_host_unreachable(self) -> bool:
        return any(health.state == "unreachable" for health in self._ui_state.service_health.values())

    def _poll_host(self, now: float) -> None:
        if self._pending_request_time is None:
            if self._remote_roles:
                self._pending_request_time = now
                self._clients.send_request("depot", HealthRequest(), self._handle_host_reply)
        elif now > self._pending_request_time + HOST_TIMEOUT_S and not self._is_host_unreachable:
            self._update_health(dict.fromkeys(self._remote_roles, ServiceHealth("unreachable")))
            self._alert_operator("The host does not answer; episodes wait here until it does")

    def _handle_host_reply(self, reply: Message) -> None:
        self._pending_request_time = None
        if self._is_host_unreachable:
            logger.info("The host answers again")
            self._ui_state.show_message("The host answers again")
        if isinstance(reply, HealthReport):
            self._apply_report(reply)

    def _apply_report(self, report: HealthReport) -> None:
        alerts = []
        for role, health in report.services.items():
            previous_health = self._ui_state.service_health.get(role)
            is_changed = previous_health is None or previous_health.state != health.state
            restart_count = report.restart_counts.get(role, 0)
            if restart_count > self._restart_counts.get(role, restart_count):
                alerts.append(f"The {SERVICE_NAMES[role]} died, and is being restarted")
            elif role == "robot" and health.state == "exited" and is_changed:
                alerts.append("The robot process died, and the arm stops by itself")
                self._ui_state.robot_status = None
            elif health.state == "paused" and is_changed:
                alerts.append(f"The {SERVICE_NAMES[role]} is paused")
            self._restart_counts[role] = restart_count
        self._update_health(report.services)
        if alerts:
            self._alert_operator(". ".join(alerts))

    def _update_health(self, health_by_role: dict[ServiceRole, ServiceHealth]) -> None:
        # A new dict, since the web server's threads read the old one.
        self._ui_state.service_health = self._ui_state.service_health | health_by_role

    def _alert_operator(self, message: str) -> None:
        logger.info("%s", message)
        self._ui_state.alert_operator(message)
