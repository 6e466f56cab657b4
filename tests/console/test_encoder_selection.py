"""The `features` section of the training config selects a new workspace's encoder, and never changes a pinned one."""

import pytest

from etude.services.encoder_selection import select_encoder_spec
from etude_core.config.training_config import FeatureEncoderConfig
from etude_core.errors import EtudeError
from etude_core.schema.encoder_spec import EncoderSpec, PretrainedModelSpec
from etude_core.storage.workspace import Workspace

DEFAULT_SPEC = EncoderSpec("int8")


def select_spec(root, download_weights=False, **features):
    return select_encoder_spec(Workspace(root), DEFAULT_SPEC, FeatureEncoderConfig(**features), download_weights)


def test_new_workspace_pins_a_hub_name_and_a_directory(tmp_path):
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").touch()
    features = {"image_model": "facebook/dinov2-base", "text_model": "bert", "image_size_px": 224, "layers": 6}
    expected = EncoderSpec(
        "int8", PretrainedModelSpec("facebook/dinov2-base"), PretrainedModelSpec(str(tmp_path / "bert")), 224, 6
    )
    assert select_spec(tmp_path, **features) == expected
    assert select_spec(tmp_path, **features) == expected
    assert select_spec(tmp_path) == expected


def test_naming_the_default_model_keeps_its_revision(tmp_path):
    assert select_spec(tmp_path, image_model=DEFAULT_SPEC.image.name) == DEFAULT_SPEC


def test_value_that_differs_from_the_pinned_one_is_named(tmp_path):
    select_spec(tmp_path)
    with pytest.raises(EtudeError, match=r"features\.image_size_px is 224, but .* is pinned to 112"):
        select_spec(tmp_path, image_size_px=224)


@pytest.mark.parametrize(("name", "message"), [("./missing", "not a directory"), (".", r"no config\.json")])
def test_invalid_directory_is_not_pinned(tmp_path, name, message):
    with pytest.raises(EtudeError, match=rf"features\.image_model.*{message}"):
        select_spec(tmp_path, image_model=name)
    assert select_spec(tmp_path) == DEFAULT_SPEC


def test_model_that_cannot_be_downloaded_is_not_pinned(tmp_path, monkeypatch):
    def fail_download(model, filename):
        raise EtudeError(f"Cannot download {model.name}")

    monkeypatch.setattr(PretrainedModelSpec, "fetch_file", fail_download)
    with pytest.raises(EtudeError, match="Cannot download"):
        select_spec(tmp_path, download_weights=True, image_model="facebook/misspelled")
    assert select_spec(tmp_path) == DEFAULT_SPEC
