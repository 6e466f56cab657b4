import pytest

from etude_core.encoders.runtime import Encoders
from etude_core.storage.workspace import Workspace
from tests.support.trainer_factory import ENCODER_NAMES, LinearRewardClient, make_sources


@pytest.fixture
def sources(tiny_encoder, tmp_path):
    Workspace(tmp_path).pin_encoder_spec(tiny_encoder)
    return make_sources(Encoders(tiny_encoder, tmp_path / "cache", "cpu"), tmp_path, LinearRewardClient(tmp_path))


@pytest.fixture(params=ENCODER_NAMES)
def encoder_name(request):
    return request.param
