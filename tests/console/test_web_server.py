"""The web server's access control, limits and error handling, on a loopback port and with no services."""

import http.client
import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from etude.services.console_log import open_console_log
from etude.ui.keyboard import KeyPress
from etude.ui.state import UiState
from etude.ui.web.app import MAX_COMMAND_BYTES
from etude.ui.web.server import WebUi
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace

START_KEY_BODY = json.dumps({"type": "key", "action": "go"}).encode()


@pytest.fixture
def server(tmp_path):
    workspace = Workspace(tmp_path)
    ui_state = UiState("Heading")
    presses = []
    web_ui = WebUi(workspace, ui_state, on_key_press=presses.append, on_relabel=lambda episode, outcome: None)
    with open_console_log(workspace), web_ui.serve_web_ui(0):
        port = urlsplit(ui_state.web_ui_url).port
        yield SimpleNamespace(workspace=workspace, web_ui=web_ui, ui_state=ui_state, presses=presses, port=port)


def send_request(server, path, body=None, token=None, **headers):
    """Return the response, after checking the headers that every response must have."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
    connection.request("POST" if body else "GET", f"/{token or server.web_ui.access_token}/{path}", body, headers)
    with connection.getresponse() as response:
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert response.headers["Cache-Control"] == "no-store"
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        return SimpleNamespace(status=response.status, body=response.read())


def test_page_state_and_commands_are_served_through_a_tunnel(server):
    headers = {"Host": "localhost:8000", "Origin": "http://localhost:8000"}
    assert b"<title>Etude</title>" in send_request(server, "", **headers).body
    assert json.loads(send_request(server, "state?1", **headers).body)["heading"] == "Heading"
    assert send_request(server, "command", START_KEY_BODY, **headers).status == 200
    assert server.presses == [KeyPress("go", "page")]


@pytest.mark.parametrize(
    "options",
    [
        {"token": "incorrect"},
        {"token": "%C3%A9"},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Host": "localhost.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
    ],
)
def test_wrong_token_host_or_origin_is_forbidden(server, options):
    assert send_request(server, "command", START_KEY_BODY, **options).status == 403
    assert send_request(server, "missing", **options).status == 403
    assert not server.presses


@pytest.mark.parametrize(
    ("path", "expected_status"), [("server.py", 404), ("camera/top", 404), ("a/b/c/d", 404), ("episodes/..", 400)]
)
def test_invalid_path_is_rejected(server, path, expected_status):
    assert send_request(server, path).status == expected_status


def test_body_is_read_only_up_to_the_limit(server):
    body = START_KEY_BODY[:-1].ljust(MAX_COMMAND_BYTES)
    assert send_request(server, "command", body, **{"Content-Length": str(2**40)}).status == 400
    assert send_request(server, "command", b"{", **{"Content-Length": "many"}).status == 400
    assert not server.presses


def test_unexpected_exception_is_logged_and_not_printed(server, capfd):
    server.ui_state.stages.append(object())
    assert send_request(server, "state").status == 500
    log_text = (server.workspace.log_directory / "console.log").read_text()
    assert "failed to answer GET 'state'" in log_text
    assert "AttributeError" in log_text
    assert server.web_ui.access_token not in log_text
    assert capfd.readouterr() == ("", "")


def test_port_in_use_is_named(server):
    with pytest.raises(EtudeError, match=f"port {server.port}"), server.web_ui.serve_web_ui(server.port):
        pass
