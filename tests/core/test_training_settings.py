"""The resolution of a `TrainingConfig` from defaults, a preset, `training.toml` and `--set`."""

import itertools
import re

import pytest

from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import (
    FILENAME,
    TrainingSettings,
    apply_values,
    get_default_config,
    list_changed_values,
    save_run_config,
)
from etude_core.errors import EtudeError

FILE_TEXT = """\
[sac]
utd_ratio = 5
n_step = 2

[perception.crops]
top = [0.1, 0.2, 0.9, 1]
"""


def load_settings(root, file_text=None, *assignments):
    if file_text is not None:
        (root / FILENAME).write_text(file_text)
    return TrainingSettings.load(root, assignments)


def test_device_selects_the_preset_unless_one_is_set(tmp_path):
    assert load_settings(tmp_path).resolve_config("cpu") == TrainingConfig()
    assert load_settings(tmp_path).resolve_config("cuda") == get_default_config("large") != TrainingConfig()
    assert load_settings(tmp_path, None, "preset=small").resolve_config("cuda") == TrainingConfig()
    assert load_settings(tmp_path, 'preset = "large"').resolve_config("cpu") == get_default_config("large")


def test_encoder_selects_its_own_defaults(tmp_path):
    expected = get_default_config("small", "layout")
    assert expected.sac != TrainingConfig().sac
    assert load_settings(tmp_path).resolve_config("cpu", "layout") == expected
    assert load_settings(tmp_path, None, "perception.encoder=layout").resolve_config("cpu") == expected
    settings = load_settings(tmp_path, None, "perception.encoder=keypoints")
    assert settings.resolve_config("cpu", "layout") == TrainingConfig()


def test_assignments_override_the_file_which_overrides_the_preset(tmp_path):
    assignments = ("sac.n_step=9", "sac.n_step = 4", "preset=large", "perception.crops.wrist=[0, 0, 0.5, 0.5]")
    config = load_settings(tmp_path, FILE_TEXT, *assignments).resolve_config("cpu")
    assert list_changed_values(config, get_default_config("large")) == {
        "sac.utd_ratio": 5,
        "sac.n_step": 4,
        "perception.crops.top": (0.1, 0.2, 0.9, 1),
        "perception.crops.wrist": (0, 0, 0.5, 0.5),
    }


INVALID_SETTINGS = [
    ("sac.utd_ration=8", "sac.utd_ration is not a known key", "(nearest: utd_ratio)"),
    ("sacc.gamma=0.9", "sacc is not a known key", "(nearest: sac)"),
    ("sac=3", "sac must be a table", ""),
    ("sac.utd_ratio=0", "sac.utd_ratio is 0", "a whole number from 1 to 100"),
    ("sac.utd_ratio=2.5", "sac.utd_ratio is 2.5", "a whole number"),
    ("sac.utd_ratio=true", "sac.utd_ratio is True", "a whole number"),
    ("sac.gamma.value=1", "sac.gamma is {'value': 1}", "a number"),
    ("sac.gamma=nan", "sac.gamma is nan", "a number from 0.5 to 0.999"),
    ("reward.success_bonus=inf", "reward.success_bonus is inf", "a number from 0 to 100"),
    ('preset="huge"', "preset is 'huge'", "one of small, large"),
    ("perception.image_size_px=100", "perception.image_size_px is 100", "a multiple of 56"),
    ("perception.backbone=18", "perception.backbone is 18", "text in quotes"),
    ("perception.crops.top=[0, 0, 1]", "perception.crops.top is [0, 0, 1]", "[left, top, right, bottom]"),
    ("perception.crops.top=[0, 0, 1, nan]", "perception.crops.top is [0, 0, 1, nan]", "each from 0 to 1"),
    ("perception.crops.top=[0.5, 0, 0.4, 1]", "perception.crops.top is [0.5, 0.0, 0.4, 1.0]", "at least 0.05"),
    ('policy.frozen_axes="x"', "policy.frozen_axes is 'x'", "a list of axis names"),
    ("policy.freeze_idle_axes=1", "policy.freeze_idle_axes is 1", "true or false"),
]


@pytest.mark.parametrize("source", [FILENAME, "--set"])
@pytest.mark.parametrize(("setting", "expected_problem", "expected_hint"), INVALID_SETTINGS)
def test_invalid_setting_is_named_with_its_source(tmp_path, source, setting, expected_problem, expected_hint):
    arguments = (setting,) if source == FILENAME else (None, setting)
    with pytest.raises(EtudeError, match=f"{re.escape(f'{source}: {expected_problem}')}.*{re.escape(expected_hint)}"):
        load_settings(tmp_path, *arguments)


@pytest.mark.parametrize("assignment", ["sac.gamma", "=3", ""])
def test_assignment_needs_a_key_and_a_value(tmp_path, assignment):
    with pytest.raises(EtudeError, match="expected KEY=VALUE"):
        load_settings(tmp_path, None, assignment)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"[sac]\ngamma = 0,9", "line 2"),
        (b"[sac]\ngamma = 0.9\nGAMMA = 0.8", "sac.gamma is given twice"),
        (FILE_TEXT.encode("utf-16"), "not UTF-8"),
        (b"format = 2\nfuture_key = 1", "format 2"),
    ],
)
def test_unreadable_file_is_named_with_the_cause(tmp_path, content, expected_error):
    (tmp_path / FILENAME).write_bytes(content)
    with pytest.raises(EtudeError, match=f"{FILENAME}.*{expected_error}"):
        load_settings(tmp_path)


def test_letter_case_of_keys_and_choices_is_ignored(tmp_path):
    config = load_settings(tmp_path, FILE_TEXT.upper(), "Preset=LARGE", "Perception.Backbone=Me/Net").resolve_config(
        "cpu"
    )
    assert config == load_settings(tmp_path, FILE_TEXT, "preset=large", "perception.backbone=Me/Net").resolve_config(
        "cpu"
    )
    assert config.perception.backbone == "Me/Net"


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    expected = load_settings(tmp_path, FILE_TEXT).resolve_config("cpu")
    (tmp_path / FILENAME).write_text(FILE_TEXT, encoding="utf-8-sig", newline="\r\n")
    assert load_settings(tmp_path).resolve_config("cpu") == expected != TrainingConfig()


@pytest.mark.parametrize(("preset", "encoder"), list(itertools.product(["small", "large"], ["keypoints", "layout"])))
def test_saved_config_is_a_settings_file_that_gives_the_same_config(tmp_path, preset, encoder):
    values = {"perception.crops.top": [0.1, 0, 1, 1], "policy.frozen_axes": ["left_*"], "sac.actor_ema_rate": 1e-5}
    config = apply_values(get_default_config(preset, encoder), values)
    save_run_config(config, tmp_path)
    assert all(load_settings(tmp_path).resolve_config(device) == config for device in ("cpu", "cuda"))


def test_practice_continues_from_the_saved_config_under_new_overrides(tmp_path):
    pretraining_config = get_default_config("large", "layout")
    run_directory = tmp_path / "run"
    assert load_settings(tmp_path).resolve_run_config(pretraining_config, run_directory) == pretraining_config
    saved_values = {"sac.tau": 0.5, "sac.utd_ratio": 2, "sac.n_step": 7}
    save_run_config(apply_values(pretraining_config, saved_values), run_directory)
    settings = load_settings(tmp_path, FILE_TEXT, "sac.n_step=4", "perception.online_updates=0")
    config = settings.resolve_run_config(pretraining_config, run_directory)
    # The file's crop applies only to the next pretraining.
    expected = {"sac.tau": 0.5, "sac.utd_ratio": 5, "sac.n_step": 4, "perception.online_updates": 0}
    assert list_changed_values(config, pretraining_config) == expected


@pytest.mark.parametrize(
    "assignment",
    [
        "preset=large",
        "decision_period_s=0.1",
        "perception.encoder=layout",
        "perception.crops.top=[0, 0, 1, 0.5]",
        "policy.hidden_dim=64",
        "iql.updates=5",
        "features.layers=2",
        "reward.updates=5",
    ],
)
def test_pretraining_key_is_refused_in_practice_unless_it_is_unchanged(tmp_path, assignment):
    settings = load_settings(tmp_path, None, assignment)
    key = assignment.partition("=")[0]
    with pytest.raises(EtudeError, match=f"--set {key}=.* changes the pretrained policy"):
        settings.resolve_run_config(TrainingConfig(), tmp_path / "run")
    pretraining_config = settings.resolve_config("cpu")
    assert settings.resolve_run_config(pretraining_config, tmp_path / "run") == pretraining_config
