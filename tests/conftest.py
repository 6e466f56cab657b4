"""Session-wide settings, markers and fixtures."""

import os
import shutil
import string
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tokenizers import BertWordPieceTokenizer

from etude_core.schema.encoder_spec import EncoderSpec, PretrainedModelSpec
from tests.support.cli_driver import start_chromium

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Launched services import `tests.support.fakes` from the repository root.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))

E2E_DIRECTORY = Path(__file__).parent / "e2e"


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects by marker
def pytest_collection_modifyitems(items):
    """Mark every test under tests/e2e as `e2e`."""
    for item in items:
        if item.path.is_relative_to(E2E_DIRECTORY):
            item.add_marker(pytest.mark.e2e)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Random DINOv2 and BERT models in the published file format, so that no test downloads anything."""
    from transformers import BertConfig, BertModel, Dinov2Config, Dinov2Model

    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
    for name, model in (
        ("image", Dinov2Model(Dinov2Config(image_size=98, patch_size=14, **sizes))),
        ("text", BertModel(BertConfig(vocab_size=len(tokens), intermediate_size=64, **sizes))),
    ):
        with torch.no_grad():
            for parameter in model.parameters():  # fresh biases and scales are 0 and 1, which would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(directory / name)
    BertWordPieceTokenizer({token: i for i, token in enumerate(tokens)}).save(
        str(directory / "text" / "tokenizer.json")
    )
    return EncoderSpec(
        "int8", PretrainedModelSpec(str(directory / "image")), PretrainedModelSpec(str(directory / "text")), size=56
    )


@pytest.fixture(scope="session")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    with start_chromium() as browser:
        yield browser
