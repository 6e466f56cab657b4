"""The reachability value."""

import numpy as np
import pytest

from etude_core.nn.reachability_value import TYPICAL_VALUE_GAIN_NATS, ReachabilitySpec, ReachabilityValue, ValueInputs
from etude_reward.models.combined_reward import LIKELY_FAILURE_WARNING, UNREACHABLE_WARNING, CombinedReward
from etude_reward.models.progress_model import ProgressModel, RewardSpec
from etude_reward.training import reachability_trainer
from tests.support.reachability_chain import CHAIN_STEPS, estimate_chain_distances


@pytest.mark.e2e
def test_value_recovers_the_steps_to_the_goal_on_a_chain():
    estimated, expected = estimate_chain_distances()
    assert abs(estimated - expected).mean() < 0.1 * CHAIN_STEPS
    assert (np.diff(estimated) < 0).all()


def test_value_prefers_the_action_toward_the_instruction_object(tiny_encoder):
    def make_value_inputs(goal, steps=6):
        states = np.linspace(0, goal, steps + 1)[:, None]
        object_positions = np.array([[[goal, 0]]], np.float32)
        return ValueInputs(np.zeros((steps + 1, 1, 2), np.float32), states, np.ones(2, np.float32), object_positions)

    episodes = [
        reachability_trainer.SuccessfulEpisode(make_value_inputs(goal), np.ones((1, 2), np.float32), str(goal))
        for goal in (-0.4, -0.2, 0.2, 0.4)
    ]
    trainer = reachability_trainer.ReachabilityTrainer(
        reachability_trainer.make_reachability_model(episodes, 1, tiny_encoder), episodes, 200
    )
    for _ in range(200):
        trainer.update()
    displacements = np.array([[-0.05], [0.05]])
    assert [
        trainer.calibrate_model().select_best_action(make_value_inputs(goal, 0), displacements) for goal in (-0.3, 0.3)
    ] == [0, 1]


@pytest.mark.parametrize(("reward_source", "progress"), [("rewind", 0.2), ("value", 1.0), ("both", 0.6)])
def test_reward_source_sets_the_blend_and_does_not_affect_warnings(tiny_encoder, reward_source, progress):
    value = ReachabilityValue(
        ReachabilitySpec(
            encoder=tiny_encoder,
            image_features=2,
            text_features=2,
            state_dim=1,
            action_dim=1,
            camera_count=1,
            prompt_image_count=0,
            typical_decision_count=4,
        )
    )
    value.value_threshold.fill_(-1)
    model = CombinedReward(ProgressModel(RewardSpec(tiny_encoder, 2, 2, reward_source=reward_source)), value)
    assert model.blend_progress(np.array([0.2]), np.array([0, TYPICAL_VALUE_GAIN_NATS])) == pytest.approx([progress])
    traces = [-2.0], [-2, 1, TYPICAL_VALUE_GAIN_NATS], [-2.0] * 2, [0, TYPICAL_VALUE_GAIN_NATS, -2], [0.0] * 7
    assert [model.get_warning(np.array(trace)) for trace in traces] == [
        "",
        "",
        UNREACHABLE_WARNING,
        LIKELY_FAILURE_WARNING,
        LIKELY_FAILURE_WARNING,
    ]
