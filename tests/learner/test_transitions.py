"""From an episode's journal to the transitions in replay."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude_core.config.training_config import RewardConfig, SacConfig, TrainingConfig
from etude_core.config.training_settings import get_default_config
from etude_core.storage.episode_store import EpisodeStore
from etude_learner.data.replay_buffer import ReplayBuffer, sample_batch
from etude_learner.data.trajectory import Trajectory, select_phase_ticks
from etude_learner.data.transitions import compute_rewards, make_transitions, relabel_interventions
from tests.support.factories import BIMANUAL, SLIDER, write_episode
from tests.support.trainer_factory import ENCODER_NAMES

CONFIG = TrainingConfig(sac=SacConfig(gamma=0.25, n_step=2))


def make_three_transitions(success, first_observation=0):
    observations = first_observation + torch.arange(4.0)[:, None]
    rewards = np.array([1, 8, 16])
    return make_transitions(observations, np.zeros((3, 1)), rewards, np.array([1, 0.5, 0.5]), success, CONFIG.sac)


def test_returns_are_discounted_by_duration_and_a_timeout_is_bootstrapped():
    batch = make_three_transitions(success=False)
    assert batch.reward.tolist() == [1 + 8 / 4, 8 + 16 / 2, 16]
    assert batch.discount.tolist() == [1 / 8, 1 / 4, 1 / 2]
    assert batch.next_observation[:, 0].tolist() == [2, 3, 3]


def test_only_success_is_terminal():
    assert make_three_transitions(success=True).discount.tolist() == [1 / 8, 0, 0]


def test_velocity_of_a_decision_is_that_of_the_actions_sent_after_its_latency(tmp_path):
    sent_actions = [0.0, 1, 1, 1, 1, -0.5, -0.5, -0.5, -0.5, 0.25, 0.25]
    trajectory = Trajectory.from_episode(write_episode(EpisodeStore(tmp_path), "one", sent_actions))
    assert trajectory.velocities[:, 0].tolist() == [1, -0.5, 0.25]
    assert trajectory.durations.tolist() == [1, 1, 0.75]
    assert trajectory.poses[:, 0] == pytest.approx([0, 0.4, 0.2, 0.25])


def test_decision_that_never_took_effect_is_dropped(tmp_path):
    store = EpisodeStore(tmp_path)
    trajectory = Trajectory.from_episode(write_episode(store, "one", [0.0, 1, 1, 1, 1]))
    assert (trajectory.observation_indices, trajectory.durations.tolist()) == ([0, 2], [1.25])
    assert Trajectory.from_episode(write_episode(store, "two", [0.0])) is None


def test_phases_are_one_chunk_apart_and_end_in_the_last_observation(tmp_path):
    episode = write_episode(EpisodeStore(tmp_path), "one", [0.5] * 10)
    phases = select_phase_ticks(episode, SLIDER.chunk_ticks)
    assert [[tick.step for tick in phase] for phase in phases] == [[0, 4, 8, 10], [1, 5, 9, 10], [2, 6, 10]]
    assert Trajectory.from_episode(episode, SLIDER, phases[2]).states[:, 0] == pytest.approx([0.1, 0.3, 0.5])


@given(st.floats(-1, 1), st.floats(-0.5, 0.5), st.integers(1, 8))
@pytest.mark.parametrize("space", [BIMANUAL.action_space, SLIDER.action_space])
def test_mean_velocity_inverts_make_action_chunk(space, speed, position, tick_count):
    velocity = np.full(len(space.names), speed)
    pose = np.full(len(space.names), position)
    actions = space.make_action_chunk(velocity, pose, 8)[:tick_count]
    assert space.compute_mean_velocity(actions, pose) == pytest.approx(velocity, abs=1e-9)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.lists(st.floats(0, 1), min_size=1, max_size=30))
@pytest.mark.parametrize("encoder", ENCODER_NAMES)
def test_finishing_from_any_state_returns_more_than_hovering(encoder, past_progress, hovering_progress):
    config = get_default_config("small", encoder)
    progress = np.array([0, *past_progress, hovering_progress[0]])
    finishing_reward = compute_rewards(progress, len(progress) - 1, True, config.reward)[-1]
    progress = np.array([past_progress[-1], *hovering_progress])
    hovering_rewards = compute_rewards(progress, len(progress) - 1, False, config.reward)
    assert hovering_rewards @ config.sac.gamma ** np.arange(len(hovering_rewards)) < finishing_reward


def test_interventions_are_cloned_and_the_actions_before_them_are_not(tmp_path):
    episode = write_episode(EpisodeStore(tmp_path), "one", [0.5] * 17, operator_steps=range(9, 13))
    trajectory = Trajectory.from_episode(episode)
    assert trajectory.is_intervention.tolist() == [False, False, True, False]
    batch = make_transitions(
        torch.zeros(5, 1), trajectory.velocities, np.zeros(4), trajectory.durations, True, CONFIG.sac
    )
    batch = relabel_interventions(batch, trajectory.is_intervention, CONFIG)
    assert batch.bc_weight.tolist() == [0, 0, CONFIG.sac.operator_bc_weight, 1]
    assert batch.reward.tolist() == pytest.approx([0, -CONFIG.reward.intervention_penalty, 0, 0])


def test_without_progress_only_success_is_rewarded():
    config = RewardConfig()
    assert compute_rewards(None, 3, True, config).tolist() == [0, 0, config.success_bonus]
    assert not compute_rewards(None, 3, False, config).any()


def test_buffer_overwrites_its_oldest_rows_and_batches_mix_buffers():
    online_buffer = ReplayBuffer(capacity=4)
    online_buffer.add_batch(make_three_transitions(False))
    online_buffer.add_batch(make_three_transitions(False, first_observation=10))
    success_buffer = ReplayBuffer(100)
    success_buffer.add_batch(make_three_transitions(True, first_observation=20))
    torch.manual_seed(0)
    batch = sample_batch(400, online_buffer, [(success_buffer, 0.25), (ReplayBuffer(100), 0.5)])
    assert (len(batch.reward), batch.bc_weight.ceil().sum()) == (400, 100)
    assert set(batch.observation[:, 0].tolist()) == {2, 10, 11, 12, 20, 21, 22}
