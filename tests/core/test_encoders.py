"""The ONNX encoders against transformers, and the feature cache."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import BertModel, Dinov2Model

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.schema.instruction import MAX_CHARACTERS
from etude_core.storage.episode_store import EpisodeStore
from etude_core.storage.workspace import Workspace
from etude_core.transport import frame_compression
from etude_core.vision.thumbnails import THUMBNAIL_DIM, extract_thumbnails
from tests.support.factories import SLIDER, render_slider_frame, write_episode
from tests.support.in_process_cli import etude

PRECISIONS = pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.01), ("int8", 0.05)])


def compute_relative_error(actual, expected):
    expected = np.asarray(expected, float)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@PRECISIONS
@torch.no_grad()
def test_image_features_match_transformers(tiny_encoder, tmp_path, precision, tolerance):
    image = np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)
    pixels = (torch.tensor(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    tokens = Dinov2Model.from_pretrained(tiny_encoder.image.name)(pixels.permute(2, 0, 1)[None]).last_hidden_state[0]
    cells = torch.nn.functional.avg_pool2d(tokens[1:].T.reshape(-1, 4, 4), 2).flatten(1).T

    actual = Encoders(replace(tiny_encoder, precision=precision), tmp_path, "cpu").encode_image(image)
    assert compute_relative_error(actual[:-THUMBNAIL_DIM], torch.cat([tokens[:1], cells]).flatten().numpy()) < tolerance
    assert np.array_equal(extract_thumbnails(actual), image)


@PRECISIONS
@pytest.mark.parametrize("text", ["Close the window", "!" * MAX_CHARACTERS], ids=["short", "longest"])
@torch.no_grad()
def test_text_features_match_transformers(tiny_encoder, tmp_path, precision, tolerance, text):
    ids = Tokenizer.from_file(str(tiny_encoder.text.fetch_file("tokenizer.json"))).encode(text).ids
    expected = BertModel.from_pretrained(tiny_encoder.text.name)(torch.tensor([ids])).last_hidden_state[0].mean(0)

    actual = Encoders(replace(tiny_encoder, precision=precision), tmp_path, "cpu").encode_text(text)
    assert compute_relative_error(actual, expected.numpy()) < tolerance


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_features_are_invariant_to_batching_and_transport_resizing(tiny_encoder, tmp_path, precision):
    encoders = Encoders(replace(tiny_encoder, precision=precision), tmp_path, "cpu")
    images = list(np.random.default_rng(0).integers(256, size=(3, 96, 128, 3), dtype=np.uint8))
    compressed = [frame_compression.compress_frame(image, tiny_encoder.size, lossy=False) for image in images]
    single_frame_features = np.array([encoders.encode_image(image) for image in images])
    np.testing.assert_allclose(
        encoders.encode_images(compressed), single_frame_features, atol=0 if precision == "int8" else 0.005
    )


def test_different_encoder_specs_have_different_cache_directories(tiny_encoder, tmp_path):
    changes = [{}, {"precision": "fp32"}, {"size": 112}, {"grid": 1}, {"layers": 1}, {"image": tiny_encoder.text}]
    assert len({replace(tiny_encoder, **change).get_directory(tmp_path) for change in changes}) == len(changes)


@pytest.mark.parametrize("cached", ["nothing", "some frames", "garbage"])
def test_features_are_rebuilt_from_the_video(tiny_encoder, tmp_path, cached):
    episode = write_episode(EpisodeStore(tmp_path), "one", [1.0] * 9)
    cache = FeatureCache(Encoders(tiny_encoder, tmp_path, "cpu"))
    live_features = np.array(
        [
            [cache.encoders.encode_image(render_slider_frame(SLIDER.cameras[0], tick.inputs.state[0]))]
            for tick in episode.observed_ticks
        ]
    )
    if cached != "nothing":
        cache.put("one", [0, 8], live_features[::2])
    if cached == "garbage":
        next(tmp_path.rglob("one.safetensors")).write_bytes(b"garbage")

    rebuilt = cache.get(episode)
    assert [np.argmin([compute_relative_error(row, other) for other in live_features]) for row in rebuilt] == [
        0,
        1,
        2,
        3,
    ]
    assert compute_relative_error(rebuilt, live_features) < 0.05


def test_cached_features_need_no_video(tiny_encoder, tmp_path):
    episode = write_episode(EpisodeStore(tmp_path), "one", [1.0] * 5)
    cache = FeatureCache(Encoders(tiny_encoder, tmp_path, "cpu"))
    features = np.arange(6.0).reshape(3, 1, 2)
    cache.put("one", [0, 4, 5], features)
    (episode.directory / "eye.mp4").unlink()
    assert np.array_equal(cache.get(episode), features)


@pytest.mark.e2e
def test_encode_command_caches_the_same_features_as_training(tiny_encoder, tmp_path):
    workspace = Workspace(tmp_path)
    encoders = Encoders(workspace.pin_encoder_spec(tiny_encoder), workspace.cache_directory, "cpu")
    episodes = [write_episode(workspace.episodes, f"episode{index}", [0.2 * index] * 8) for index in range(5)]
    assert etude(tmp_path, "encode")["episodes"] == len(list(encoders.directory.glob("features/*"))) == 5
    cache = FeatureCache(encoders)
    assert all(
        np.array_equal(cache.get(episode), cache._build_rows(episode, episode.observed_ticks)) for episode in episodes
    )
