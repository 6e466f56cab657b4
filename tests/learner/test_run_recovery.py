"""A run that resumes with damaged checkpoints, episodes or models."""

import pytest
import torch

from etude_core.errors import WorkspaceWarning
from etude_core.storage.model_files import prepare_training
from tests.support.trainer_factory import load_policy, open_run, pretrain_policy, pretrain_slider


@pytest.mark.parametrize(
    ("pattern", "source", "expected_version"),
    [("checkpoint.safetensors", "the previous checkpoint, of version 1", 4), ("checkpoint*", "version 2", 5)],
)
def test_damaged_checkpoint_falls_back_and_overwrites_no_version(
    sources, encoder_name, pattern, source, expected_version
):
    pretraining = pretrain_slider(sources, encoder_name)
    for names in (["first"], ["first", "second"]):
        intact = open_run(sources, pretraining, "run", *names, keep_versions=True).publish_policy()
    directory = sources.workspace.get_run_directory("run")
    versions = {path: path.read_bytes() for path in directory.glob("versions/*")}
    for path in list(directory.glob(pattern)):
        path.write_bytes(path.read_bytes()[:5000])

    update = open_run(sources, pretraining, "run", "first", "second", keep_versions=True).publish_policy()
    assert (update.version, update.update_count) == (expected_version, intact.update_count)
    assert "checkpoint.safetensors is damaged" in update.warnings[0]
    assert f"Learning resumes from {source}" in update.warnings[0]
    assert {path: path.read_bytes() for path in versions} == versions
    assert not open_run(sources, pretraining, "run", "first", "second", keep_versions=True).publish_policy().warnings


def test_run_with_no_checkpoint_keeps_its_latest_actor(sources):
    pretraining = pretrain_slider(sources)
    practiced = open_run(sources, pretraining, "run", "first", keep_versions=True).publish_policy()
    sources.workspace.get_checkpoint_path("run").unlink()
    recovered = open_run(sources, pretraining, "run", keep_versions=True).publish_policy()
    actors = [load_policy(sources, update.policy_path).actor.state_dict() for update in (practiced, recovered)]
    torch.testing.assert_close(*actors, rtol=0, atol=0)


def test_damaged_practice_episode_does_not_block_the_next(sources):
    pretraining = pretrain_slider(sources)
    (sources.workspace.episodes.root / "first/eye.mp4").write_bytes(b"")
    trainer = open_run(sources, pretraining, "run", "first", "second")
    assert [episode.name for episode in trainer.replay.episodes] == ["second"]
    assert "Episode first is skipped" in trainer.publish_policy().warnings[0]


def test_damaged_model_is_rebuilt_from_its_training_checkpoint(sources):
    pretraining = pretrain_slider(sources)
    path = sources.workspace.get_model_path("policy")
    expected = load_policy(sources, path).state_dict()
    assert not prepare_training(sources.workspace, "policy")
    path.write_bytes(b"")
    with pytest.warns(WorkspaceWarning, match="is rebuilt"):
        assert prepare_training(sources.workspace, "policy")
    pretrain_policy(sources, pretraining)
    torch.testing.assert_close(load_policy(sources, path).state_dict(), expected, rtol=0, atol=0)
