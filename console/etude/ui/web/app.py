"""The Bottle application of the web page: its URL table, access control, body limits and error responses."""

import logging
import re
import secrets
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from wsgiref.types import WSGIApplication

import bottle

from etude.ui.web.routes import Content, PageRoutes
from etude_core.errors import EtudeError
from etude_core.vision import prompt_images

MAX_COMMAND_BYTES = 2**20
MAX_IMAGE_BYTES = prompt_images.MAX_FILE_BYTES + 1  # one byte over, so that the decoder reports a file that is too big
_TEXT_TYPE = "text/plain; charset=utf-8"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
# The port may differ, as through an SSH tunnel. Any other name is another site that uses DNS rebinding.
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")

logger = logging.getLogger(__name__)


def _check_access(access_token: str) -> None:
    """Reject the request unless its Host is loopback, any Origin is that host, and its path starts with the token."""
    host = bottle.request.environ.get("HTTP_HOST", "")
    origin = bottle.request.environ.get("HTTP_ORIGIN")
    is_same_site = _LOOPBACK_HOST_PATTERN.fullmatch(host) and origin in (None, f"http://{host}")
    token = bottle.request.path.split("/")[1]
    if not (is_same_site and secrets.compare_digest(token.encode(), access_token.encode())):
        raise bottle.HTTPError(HTTPStatus.FORBIDDEN)


def _read_body(max_bytes: int) -> bytes:
    """Return at most `max_bytes` of the body. `request.body` would first buffer all of it, whatever its size."""
    return bottle.request.environ["wsgi.input"].read(max(0, min(max_bytes, bottle.request.content_length)))


def _make_response(status: int, content: Content) -> bottle.HTTPResponse:
    return bottle.HTTPResponse(content.body, status, {"Content-Type": content.media_type} | _SECURITY_HEADERS)


def _render_error(error: bottle.HTTPError) -> bottle.HTTPResponse:
    return _make_response(error.status_code, Content(_TEXT_TYPE, HTTPStatus(error.status_code).phrase.encode()))


def _wrap_handler(handler: Callable[..., Content | None]) -> Callable[..., bottle.HTTPResponse]:
    """Return a Bottle callback that answers None with 404, invalid input with 400, and any other error with 500."""

    def handle_request(**path_arguments: str) -> bottle.HTTPResponse:
        try:
            content = handler(**path_arguments)
        except (EtudeError, OSError, ValueError) as error:
            return _make_response(HTTPStatus.BAD_REQUEST, Content(_TEXT_TYPE, str(error).encode(errors="replace")))
        except Exception:
            path = bottle.request.path.split("/", 2)[2]  # without the access token
            logger.exception("The web server failed to answer %s %r", bottle.request.method, path)
            return bottle.HTTPError(HTTPStatus.INTERNAL_SERVER_ERROR)
        return _make_response(HTTPStatus.OK, content) if content else bottle.HTTPError(HTTPStatus.NOT_FOUND)

    return handle_request


def make_app(routes: PageRoutes, access_token: str) -> WSGIApplication:
    """Return the WSGI application that serves `routes` under `/ACCESS_TOKEN/`."""
    app = bottle.Bottle()
    app.add_hook("before_request", partial(_check_access, access_token))
    app.default_error_handler = _render_error
    url_table: list[tuple[str, str, Callable[..., Content | None]]] = [
        ("GET", "", lambda: routes.read_static_file("page.html")),
        ("GET", "state", routes.get_state),
        ("GET", "camera/<camera>", routes.get_camera_frame),
        ("GET", "episodes", routes.list_episodes),
        ("GET", "episodes/<episode_name>", routes.get_episode),
        ("GET", "episodes/<episode_name>/<camera>", routes.read_video),
        ("GET", "<filename>", routes.read_static_file),
        ("POST", "command", lambda: routes.apply_command(_read_body(MAX_COMMAND_BYTES))),
        ("POST", "image", lambda: routes.convert_image(_read_body(MAX_IMAGE_BYTES))),
    ]
    for method, path, handler in url_table:
        # `_check_access` compares the first segment, in constant time.
        app.route(f"/<:re:[^/]+>/{path}", method, _wrap_handler(handler))
    return app
