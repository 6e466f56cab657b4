"""Residuals on a base policy, and the flow head, on the toy plugins' rig."""

import shutil

import numpy as np
import pytest
import torch

from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import BasePolicySpec
from etude_core.transport.messages import ExportPolicy, UsePolicy
from etude_policy.models.actors import ResidualActor
from etude_policy.models.flow_head import FlowHead
from examples.plugins import toy_plugins
from tests.support.in_process_cli import etude
from tests.support.lerobot_dataset_factory import write_dataset
from tests.support.toy_policies import HOME_POSE, list_demo_names, pretrain_toy_policy, render_frame, request_actions
from tests.support.toy_workspace import INSTRUCTION, make_toy_workspace, run_evaluation_episode
from tests.support.trainer_factory import load_policy, open_run


def practice_on_demonstrations(sources, pretraining):
    """Return the path of the policy after online updates on the demonstrations."""
    names = list_demo_names(sources.workspace)
    return (
        open_run(sources, pretraining, pretraining.model, *names, instruction=INSTRUCTION).publish_policy().policy_path
    )


@pytest.mark.e2e
def test_residual_is_zero_until_practice_changes_it(workspace, sources, server, encoder_name):
    base = BasePolicySpec("plugin", f"{toy_plugins.__file__}:Policy")
    pretraining = pretrain_toy_policy(sources, encoder_name, "residual", base=base)
    base_actions = toy_plugins.Policy().act({}, HOME_POSE, "")[:6]
    runner = server.runner
    runner.use_policy(UsePolicy(f"models/{pretraining.model}.safetensors"))
    np.testing.assert_allclose(request_actions(runner, workspace, "a", render_frame(9)), base_actions, atol=1e-5)
    runner.use_policy(UsePolicy(practice_on_demonstrations(sources, pretraining)))
    assert np.abs(request_actions(runner, workspace, "b", render_frame(9)) - base_actions).max() > 0.01
    with pytest.raises(EtudeError, match="cannot stand alone"):
        server.export_policy(ExportPolicy(INSTRUCTION))


def test_residual_is_bounded_for_any_network_output():
    base_actions = torch.linspace(-1, 1, 41)[:, None]
    actor = ResidualActor(1, 1, 8, 1.0, lambda observations: observations)
    assert torch.equal(actor.select_action(base_actions), base_actions)
    torch.nn.init.constant_(actor.net[6].bias, -1e6)
    assert 0.5 < (base_actions - actor.select_action(base_actions)).max() < 0.93


@pytest.mark.e2e
@pytest.mark.parametrize(("name", "target"), [("radians", 0.7), ("far", 400.0)])
def test_base_in_other_units_is_rejected_before_training(workspace, sources, encoder_name, name, target):
    (workspace.root / f"{name}.py").write_text(f"class Policy:\n    def act(self, *_): return [[{target}, 0.0]] * 9\n")
    with pytest.raises(EtudeError, match="other units"):
        pretrain_toy_policy(sources, encoder_name, name, base=BasePolicySpec("plugin", f"{name}.py:Policy"))
    assert not list(workspace.root.glob(f"models/*{name}*"))


@pytest.mark.e2e
def test_flow_head_keeps_two_modes_and_its_noise_selects_one():
    torch.manual_seed(0)
    flow = FlowHead(1, 1, 2, 32)
    observations = torch.zeros(128, 1)
    optimizer = torch.optim.Adam(flow.parameters(), 5e-3)
    for _ in range(400):
        modes = torch.randn(128, 1).sign()
        optimizer.zero_grad()
        flow.compute_loss(observations, modes * torch.tensor([0.8, -0.1, 0.1])).mean().backward()
        optimizer.step()
    chunks = flow(observations[:2], torch.tensor([[-1.0], [1.0]]))[..., 0].detach()
    assert -1 < chunks[0, 0] < -0.4 < 0.4 < chunks[1, 0] < 1  # a regression would give their mean, 0
    assert (chunks[1, 2] - chunks[1, 1]) > 0.05 > -0.05 > (chunks[0, 2] - chunks[0, 1])


@pytest.mark.e2e
@pytest.mark.parametrize("head", ["flow", "dsrl"])
def test_practice_changes_the_actions_of_a_flow_head_but_not_its_weights(
    workspace, sources, server, encoder_name, head
):
    pretraining = pretrain_toy_policy(sources, encoder_name, head, 200, head=head)
    pretrained_path = f"models/{pretraining.model}.safetensors"
    server.runner.use_policy(UsePolicy(pretrained_path))
    _, first_frame = next(workspace.episodes.load(list_demo_names(workspace)[0]).iter_images("eye"))
    assert request_actions(server.runner, workspace, "a", first_frame)[-1, 1] > 4  # it starts along the circle
    pretrained = load_policy(sources, pretrained_path)
    practiced = load_policy(sources, practice_on_demonstrations(sources, pretraining))
    assert all(map(torch.equal, pretrained.flow.parameters(), practiced.flow.parameters(), strict=True))
    observations = torch.randn(9, pretrained.observation_encoder.layout.size)
    pretrained_actions = pretrained.actor.select_action(observations)
    assert torch.equal(pretrained_actions, pretrained.flow.compute_velocity(observations).clamp(-1, 1))
    assert not torch.allclose(practiced.actor.select_action(observations), pretrained_actions, atol=1e-4)


@pytest.mark.e2e
def test_plugin_arm_policy_and_reward_work_beside_another_robots_dataset(tmp_path, workspace, sources):
    own_workspace = make_toy_workspace(tmp_path)
    own_workspace.pin_encoder_spec(workspace.get_encoder_spec())
    sources.feature_cache.encoders.encode_text("builds the text encoder")
    shutil.copytree(workspace.cache_directory, own_workspace.cache_directory)
    shutil.copy(toy_plugins.__file__, tmp_path / "plugins.py")
    dataset = write_dataset(tmp_path / "other", episode_count=3)
    etude(tmp_path, "import", dataset, "--reward-only")
    plugin_flags = "--base", f"{tmp_path}/plugins.py:Policy", "--reward", f"{tmp_path}/plugins.py:Reward"
    etude(tmp_path, "train", "--updates", "5", *plugin_flags)

    # The toy reward is a frame's brightness, and each episode of that dataset is brighter than the last.
    result = etude(tmp_path, "score", dataset)
    assert [row["doubt"] for row in result["episodes"]] == ["looks failed", None, None]
    np.testing.assert_allclose([row["final_progress"] for row in result["episodes"]], [0.34, 0.65, 0.96], atol=0.02)
    assert len(list(tmp_path.glob("scores/*/*.png"))) == 3

    episode = run_evaluation_episode(20, own_workspace)
    assert episode.summary.start.instruction == INSTRUCTION
    np.testing.assert_allclose(np.linalg.norm(episode.sent_actions, axis=1), toy_plugins.RADIUS, rtol=0.1)
    assert np.abs(np.diff(episode.sent_actions, axis=0)).max() <= 150 / 30
