"""Serves the web page on loopback. It runs in the console process, so it costs the control loop nothing."""

import contextlib
import logging
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from socketserver import ThreadingMixIn
from typing import Any, override
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from etude.ui.keyboard import KeyPress
from etude.ui.state import UiState
from etude.ui.web.app import make_app
from etude.ui.web.routes import PageRoutes
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome
from etude_core.storage.workspace import Workspace

LOOPBACK_ADDRESS = "127.0.0.1"
SOCKET_TIMEOUT_S = 10
SHUTDOWN_POLL_INTERVAL_S = 0.05

logger = logging.getLogger(__name__)


class _LogStream:
    """Stands in for standard error, where a traceback would corrupt the terminal display."""

    def write(self, text: str, /) -> None:
        if text.strip():
            logger.error("%s", text.rstrip())

    def writelines(self, lines: list[str], /) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        pass


class _RequestHandler(WSGIRequestHandler):
    timeout = SOCKET_TIMEOUT_S

    @override
    def get_stderr(self) -> _LogStream:
        return _LogStream()

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Keep no access log: every path holds the access token."""


class _ThreadingServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    @override
    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | TimeoutError):  # browsers drop idle connections
            logger.exception("The web server failed to handle a connection")


class WebUi:
    """The web page of `ui_state` and the workspace's episodes. The callbacks are called from the server's threads."""

    def __init__(
        self,
        workspace: Workspace,
        ui_state: UiState,
        on_key_press: Callable[[KeyPress], None],
        on_relabel: Callable[[str, Outcome], None],
    ) -> None:
        # Loopback is shared with the machine's other users, who must not drive the arm or watch its cameras.
        self.access_token = secrets.token_urlsafe(12)
        self._ui_state = ui_state
        self._routes = PageRoutes(workspace, ui_state, on_key_press, on_relabel)

    @contextlib.contextmanager
    def serve_web_ui(self, port: int) -> Iterator[None]:
        """Serve on `port`, or on any free port if it is 0, and set `ui_state.web_ui_url`."""
        try:
            server = _ThreadingServer((LOOPBACK_ADDRESS, port), _RequestHandler)
        except OSError as error:
            raise EtudeError(f"The page cannot use port {port} ({error.strerror}); pass another --port.") from error
        server.set_app(make_app(self._routes, self.access_token))
        self._ui_state.web_ui_url = f"http://{LOOPBACK_ADDRESS}:{server.server_port}/{self.access_token}/"
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()
        with server:
            try:
                yield
            finally:
                server.shutdown()
