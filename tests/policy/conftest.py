import contextlib
import tempfile

import pytest

from etude_core.encoders.runtime import Encoders
from etude_core.transport.service import LaunchConfig
from etude_policy.server import PolicyServer
from tests.support.toy_workspace import make_toy_workspace
from tests.support.trainer_factory import ENCODER_NAMES, make_sources


@pytest.fixture(params=ENCODER_NAMES)
def encoder_name(request):
    return request.param


@pytest.fixture(scope="package")
def workspace(tmp_path_factory, tiny_encoder):
    """The toy plugins' workspace. Tests share it, so each gives its models and runs their own names."""
    workspace = make_toy_workspace(tmp_path_factory.mktemp("toy"))
    workspace.pin_encoder_spec(tiny_encoder)
    return workspace


@pytest.fixture(scope="package")
def sources(workspace):
    return make_sources(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu"), workspace.root)


@pytest.fixture
def launch(workspace):
    with tempfile.TemporaryDirectory() as socket_directory:  # pytest's own paths are too long for sockets
        yield LaunchConfig(str(workspace.root), socket_directory, "cpu", ())


@pytest.fixture
def server(launch):
    server = PolicyServer(launch)
    with contextlib.closing(server.runner):
        yield server
