"""A toy problem with a known optimum.

States A and B lead to each other forever, though episodes time out after two decisions. Leaving A takes a whole chunk
and leaving B half of one. State C ends in success. The reward of a decision is 1 minus its action's squared error.
"""

import numpy as np
import pytest
import torch

from etude_core.config.training_config import IqlConfig, SacConfig, TrainingConfig
from etude_learner.algorithms.critics import CriticEnsemble
from etude_learner.algorithms.iql import IqlTrainer
from etude_learner.algorithms.sac import SacTrainer
from etude_learner.data.replay_buffer import ReplayBuffer, sample_batch
from etude_learner.data.transitions import make_transitions
from etude_policy.models.actors import Actor

GAMMA = 0.6
OPTIMAL_ACTIONS = np.array([0.5, -0.4, 0.1])
# Terminal timeouts would give A less than 1.9, and whole chunks would give A and B 2.5.
OPTIMAL_VALUES = [(1 + GAMMA) / (1 - GAMMA**1.5), (1 + GAMMA**0.5) / (1 - GAMMA**1.5), 1]
STATES = torch.eye(3)
EPISODES = (([0, 1, 0], [1, 0.5], False), ([1, 0, 1], [0.5, 1], False), ([2, 0], [1], True))
SAC_CONFIG = SacConfig(
    gamma=GAMMA,
    n_step=1,
    actor_learning_rate=2e-3,
    critic_learning_rate=2e-3,
    tau=0.05,
    initial_temperature=0.01,
    target_entropy_per_axis=-1.5,
    bc_loss_weight=0,
)


def make_buffer():
    generator = np.random.default_rng(0)
    buffer = ReplayBuffer(10_000)
    for state_indices, durations, success in 200 * EPISODES:
        actions = generator.uniform(-1, 1, (len(durations), 1))
        rewards = 1 - (actions[:, 0] - OPTIMAL_ACTIONS[state_indices[:-1]]) ** 2
        buffer.add_batch(
            make_transitions(STATES[state_indices], actions, rewards, np.array(durations), success, SAC_CONFIG)
        )
    return buffer


def solve_toy_problem(trainer_type, config, run_update):
    """Return the learned action and its value in each state."""
    buffer = make_buffer()
    torch.manual_seed(0)
    actor = Actor(3, 1, 48)
    trainer = trainer_type(actor, CriticEnsemble(actor, 2), config)
    for step in range(1500):
        if step == 1200:
            trainer.set_learning_rate(2e-4)
        run_update(trainer, sample_batch(128, buffer))
    with torch.no_grad():
        actions = getattr(trainer, "ema_actor", actor).select_action(STATES)
        return actions[:, 0].tolist(), trainer.critics(STATES, torch.zeros(3), actions).mean(0).tolist()


@pytest.mark.e2e
def test_iql_reaches_the_optimum():
    config = TrainingConfig(iql=IqlConfig(learning_rate=2e-3, expectile=0.995, awr_beta=20), sac=SAC_CONFIG)
    actions, values = solve_toy_problem(IqlTrainer, config, IqlTrainer.update)
    assert actions == pytest.approx(OPTIMAL_ACTIONS, abs=0.07)
    assert values == pytest.approx(OPTIMAL_VALUES, abs=0.1)


@pytest.mark.e2e
def test_sac_reaches_the_optimum():
    def run_update(sac, batch):
        sac.update_critics(batch)
        sac.update_actor(batch)
        sac.update_ema_actor(1)

    actions, values = solve_toy_problem(SacTrainer, SAC_CONFIG, run_update)
    assert actions == pytest.approx(OPTIMAL_ACTIONS, abs=0.07)
    assert values == pytest.approx(OPTIMAL_VALUES, abs=0.1)


def test_target_of_ten_critics_is_the_minimum_of_a_random_pair():
    torch.manual_seed(0)
    critics = CriticEnsemble(Actor(3, 1, 16), 10)
    inputs = STATES[:1], torch.zeros(1), torch.zeros(1, 1)
    q_values = critics(*inputs)[:, 0].tolist()
    targets = {critics.compute_target_q(*inputs).item() for _ in range(300)}
    assert sorted(targets) == pytest.approx(sorted(q_values)[:-1])
