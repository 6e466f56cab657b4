"""Each usage error gives one line on standard error, and no traceback."""

import socket

import pytest
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from etude.cli.parser import build_parser
from etude.demo.config import DemoOptions
from etude_core.errors import EtudeError
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS, TRAINING_TASKS, UNSEEN_TASKS, resolve_task_name
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from tests.support import in_process_cli
from tests.support.demo_process import DemoProcess


def run_expecting_error(encoder, workspace, *arguments, **environment):
    with DemoProcess(encoder, workspace, *arguments, environment=environment) as demo:
        status, (line,) = demo.wait_for_exit()
    assert status == 1
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--task", "window-clos"], "did you mean window-close?"),
        (["--task", "\x1b[2J\n"], r"Unknown task '\x1b[2J\n'"),
        (["--instruction", " "], "instruction is empty"),
        (["--steps", "0"], "--steps"),
        (["--seed", "-1"], "--seed"),
        (["--reward", "dense"], "--reward"),
    ],
)
@pytest.mark.e2e
def test_invalid_argument_creates_no_workspace(tiny_encoder, tmp_path, arguments, cause):
    assert cause in run_expecting_error(tiny_encoder, tmp_path / "new", *arguments)
    assert not (tmp_path / "new").exists()


@pytest.mark.e2e
def test_cuda_without_a_gpu_is_reported(tiny_encoder, tmp_path):
    assert "needs an NVIDIA GPU" in run_expecting_error(
        tiny_encoder, tmp_path, "--device", "cuda", CUDA_VISIBLE_DEVICES=""
    )


@pytest.mark.e2e
def test_failed_download_is_reported(tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        hub_environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "hub"),
        }
        assert "Cannot download facebook/dinov2-small" in run_expecting_error(
            EncoderSpec("int8"), tmp_path, **hub_environment
        )


@pytest.mark.e2e
def test_locked_workspace_is_reported(tiny_encoder, tmp_path):
    with Workspace(tmp_path).acquire_lock():
        assert "is in use" in run_expecting_error(tiny_encoder, tmp_path)


@pytest.mark.e2e
def test_workspace_path_that_is_a_file_is_reported(tiny_encoder, tmp_path):
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in run_expecting_error(tiny_encoder, tmp_path / "file")


@pytest.mark.e2e
def test_missing_renderer_is_reported(tiny_encoder, tmp_path):
    assert "simulator cannot start" in run_expecting_error(tiny_encoder, tmp_path, MUJOCO_GL="missing")


def test_every_metaworld_task_has_an_instruction():
    assert {f"{task}-v3" for task in TASK_INSTRUCTIONS} == set(ALL_V3_ENVIRONMENTS)
    assert len(TRAINING_TASKS) == 20
    assert not set(UNSEEN_TASKS.values()) & {
        paraphrase for paraphrases in TRAINING_TASKS.values() for paraphrase in paraphrases
    }
    assert resolve_task_name(" Window_Close-V3") == "window-close"


def test_every_option_except_steps_changes_the_run_name():
    options = {"task": "push", "instruction": Instruction.parse("go"), "steps": 1, "seed": 0, "reward_source": "rewind"}
    changes = {
        "task": "reach",
        "instruction": Instruction.parse("stop"),
        "steps": 2,
        "seed": 1,
        "reward_source": "sparse",
    }
    base = DemoOptions(**options, device="cpu").run_name
    assert [key for key in changes if DemoOptions(**options | {key: changes[key]}, device="cpu").run_name == base] == [
        "steps"
    ]


@pytest.mark.parametrize("command", ["demo", "train", "practice"])
def test_set_flag_is_repeatable(command):
    assert build_parser().parse_args([command]).set == []
    assert build_parser().parse_args([command, "--set", "a=1", "--set", "b=2"]).set == ["a=1", "b=2"]


def test_practice_names_an_unknown_setting_before_it_starts_anything(tmp_path):
    with pytest.raises(EtudeError, match=r"sac\.utd_ration"):
        in_process_cli.etude(tmp_path, "practice", "--set", "sac.utd_ration=8")
    assert not list(tmp_path.iterdir())


def test_base_timeout_is_a_float_within_its_range():
    for flags in ([], ["--patience", "5"]):
        assert repr(build_parser().parse_args(["train", *flags]).base_timeout_s) == "5.0"
    for text in ("0.5", "601", "nan", "1e1"):
        with pytest.raises(EtudeError, match="--patience"):
            build_parser().parse_args(["train", "--patience", text])
