"""The config, the requests and the names that a training's options resolve to."""

import pytest

from etude.training.instruction_augmentation import augment_demonstrations
from etude.training.names import ModelName, SeriesName
from etude.training.options import TrainingOptions, resolve_config
from etude.training.requests import make_pretrain_request
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import TrainingSettings, apply_values, get_default_config
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.transport.messages import Demonstrations, TrainReward

DEFAULTS = TrainingConfig()


def resolve_options(root, has_images=False, previous_reward_updates=None, device="cpu", **fields) -> TrainingConfig:
    options = TrainingOptions(**fields)
    settings = TrainingSettings.load(root, options.assignments)
    return resolve_config(options, settings, device, has_images, previous_reward_updates)


@pytest.mark.parametrize(
    ("fields", "policy_updates", "reward_updates"),
    [
        ({}, DEFAULTS.iql.updates, 500),
        ({"updates": 20}, 20, 20),
        ({"updates": 5000}, 5000, 500),
        ({"updates": 20, "assignments": ["reward.updates=500"]}, 20, 500),
        ({"part": "reward", "updates": 5000}, DEFAULTS.iql.updates, 5000),
        ({"part": "policy", "updates": 20, "previous_reward_updates": 5000}, 20, 5000),
        (
            {"part": "policy", "previous_reward_updates": 50, "assignments": ["reward.updates=9"]},
            DEFAULTS.iql.updates,
            9,
        ),
    ],
)
def test_updates_reach_the_selected_model(tmp_path, fields, policy_updates, reward_updates):
    config = resolve_options(tmp_path, **fields)
    assert (config.iql.updates, config.reward.updates) == (policy_updates, reward_updates)


def test_reward_updates_in_the_file_are_not_capped_by_the_flag(tmp_path):
    (tmp_path / "training.toml").write_text("[reward]\nupdates = 800\n")
    assert resolve_options(tmp_path, updates=20).reward.updates == 800


def test_updates_out_of_range_are_named(tmp_path):
    with pytest.raises(EtudeError, match=r"--updates: iql\.updates"):
        resolve_options(tmp_path, updates=10**8)


def test_device_selects_the_preset(tmp_path):
    assert [resolve_options(tmp_path, device=device).preset for device in ("cpu", "cuda")] == ["small", "large"]


def test_instructions_with_images_require_the_layout_encoder(tmp_path):
    assert resolve_options(tmp_path).perception.encoder == "keypoints"
    assert resolve_options(tmp_path, has_images=True).perception.encoder == "layout"
    with pytest.raises(EtudeError, match=r"perception\.encoder=keypoints .* images"):
        resolve_options(tmp_path, has_images=True, assignments=["perception.encoder=keypoints"])


def test_policy_name_depends_on_pretraining_settings_only():
    reward = TrainReward("reward-0123abcd-rewind", Demonstrations(["episode"]), steps=500)

    def compute_name(values):
        return make_pretrain_request(reward, apply_values(get_default_config(), values), None, "direct").model

    assert compute_name({"sac.utd_ratio": 9}) == compute_name({})
    assert len({compute_name(values) for values in ({}, {"iql.updates": 9}, {"policy.hidden_dim": 32})}) == 3


def test_names_parse_and_format_alike():
    for name in ("policy-0123abcd", "reward-0123abcd-both"):
        assert str(ModelName.parse(name)) == name
    assert ModelName.parse("reward") is None
    for name in ("practice.0123456789", "demonstrations.0123456789"):
        assert str(SeriesName.parse(name)) == name
    series = SeriesName("eval", "0123456789", "policy-0123abcd", "20260101-120000", version=12)
    assert str(series) == "eval.0123456789-policy-0123abcd.20260101-120000.v12"
    assert SeriesName.parse(str(series)) == series
    assert SeriesName.parse("other-robots") is None


def test_single_task_gets_paraphrases_and_unrelated_negatives():
    start = StartCommand(Instruction.parse("Press the red button"), "demonstration", "series", max_steps=300)
    demonstrations = augment_demonstrations([EpisodeSummary("episode", start, None, "success", "label", 300, 10.0, 0)])
    assert "hit the red button" in demonstrations.paraphrases["Press the red button"]
    assert len(demonstrations.negative_instructions) > 5
    assert not [text for text in demonstrations.negative_instructions if "button" in text or "push" in text]
