"""The correction of the progress model's reward by the operator's labels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude_core.config.training_settings import get_default_config
from etude_core.schema.instruction import ImagePart, Instruction, TextPart
from etude_core.vision.prompt_images import encode_jpeg
from etude_learner.data.transitions import compute_rewards
from etude_learner.rewards.kernel_correction import KernelRewardCorrection
from tests.support.reaching_task import COLORS, REACH_INSTRUCTION, pretrain_reacher, record_episodes
from tests.support.trainer_factory import ENCODER_NAMES, make_config, open_run

PROMPT_IMAGE = np.pad(np.full((30, 30, 3), COLORS[0], np.uint8), [(8, 8), (8, 8), (0, 0)])
INSTRUCTIONS = {
    "text": REACH_INSTRUCTION,
    "image": Instruction.from_parts([TextPart("touch"), ImagePart("", encode_jpeg(PROMPT_IMAGE))]),
}


def make_path(end):
    return torch.linspace(0, end, 10)[:, None]


def test_model_applies_near_demonstrations_until_labels_override_it():
    failures = [(make_path(-9.0), False)] * 15
    demo_poses = torch.tensor([[-9.0], [20.0]])
    states = torch.tensor([[9.0], [-9.0], [20.0], [50.0]])
    model_progress = torch.full((4,), 0.9)
    correction = KernelRewardCorrection(failures, demo_poses)
    assert correction(states, model_progress).tolist() == pytest.approx([0, 0.4, 0.95, 0], abs=0.05)
    correction = KernelRewardCorrection(failures + [(make_path(9.0), True)] * 5, demo_poses)
    assert correction(states, model_progress).tolist() == pytest.approx([0.85, 0, 0, 0], abs=0.05)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=30), st.lists(st.floats(0, 1), min_size=1, max_size=60))
@pytest.mark.parametrize("encoder", ENCODER_NAMES)
def test_hovering_never_returns_more_than_finishing_now(encoder, past_progress, hovering_progress):
    config = get_default_config("small", encoder)

    def compute_return(progress, success):
        rewards = compute_rewards(np.array(progress), len(progress) - 1, success, config.reward)
        return rewards @ config.sac.gamma ** np.arange(len(rewards))

    finishing_return = compute_return([*past_progress, hovering_progress[0]], True)
    assert finishing_return > compute_return([*past_progress, *hovering_progress], False)


@pytest.mark.e2e
@pytest.mark.parametrize("practiced", INSTRUCTIONS)
@pytest.mark.parametrize("demonstrated", INSTRUCTIONS)
def test_reward_is_corrected_for_any_pair_of_instruction_kinds(sources, demonstrated, practiced):
    store = sources.workspace.episodes
    demo_names = record_episodes(store, 2, instruction=INSTRUCTIONS[demonstrated], tick_count=6)
    pretraining = pretrain_reacher(sources, demo_names, "layout", steps=2, reward="reward")
    instruction = INSTRUCTIONS[practiced]
    (name,) = record_episodes(store, 1, "practice", 100, instruction=instruction, tick_count=6)
    store.relabel_episode(name, "failure")

    def sample_rewards(is_corrected):
        config = make_config("layout", {"reward.kernel_correction": is_corrected})
        trainer = open_run(sources, pretraining, f"run-{is_corrected}", name, instruction=instruction, config=config)
        assert trainer.publish_policy().version == 1
        torch.manual_seed(0)
        return trainer.replay.sample_batch().reward

    corrected = sample_rewards(True)
    assert corrected.isfinite().all()
    assert corrected.mean() < sample_rewards(False).mean()  # the failure's progress is discounted
