"""Compares the CUDA paths with the CPU's and the eager ones. Skipped with no GPU."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from etude_core.encoders.runtime import Encoders
from etude_core.transport.messages import UsePolicy
from etude_core.vision.thumbnails import THUMBNAIL_DIM
from etude_learner.algorithms.cuda_graph import WARMUP_CALL_COUNT, CudaGraphUpdate
from etude_learner.perception.keypoint_fitting import FIRST_FINE_TUNING_EPISODE
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.policy_evaluation import evaluate_policy
from etude_policy.inference.policy_runner import PolicyRunner
from tests.support.reaching_task import (
    REACH_INSTRUCTION,
    make_observation,
    make_runner,
    pretrain_reacher,
    record_episodes,
    sample_scene,
)
from tests.support.trainer_factory import LinearRewardClient, load_run_tensors, make_sources, open_run, pretrain_slider

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def sources(tiny_encoder, tmp_path):
    encoders = Encoders(replace(tiny_encoder, precision="fp16"), tmp_path / "cache", "cuda")
    return make_sources(encoders, tmp_path, LinearRewardClient(tmp_path))


@pytest.fixture
def pretraining(sources, encoder_name):
    return pretrain_slider(sources, encoder_name, "cuda")


def test_half_precision_features_match_those_of_the_cpu(tiny_encoder, tmp_path):
    cpu = Encoders(replace(tiny_encoder, precision="fp32"), tmp_path, "cpu")
    gpu = Encoders(replace(tiny_encoder, precision="fp16"), tmp_path, "cuda")
    generator = np.random.default_rng(0)
    for batch_size in (1, 3, 1, 40, 3):  # a repeated size reuses its buffer
        images = list(generator.integers(256, size=(batch_size, 96, 128, 3), dtype=np.uint8))
        actual, expected = (encoders.encode_images(images)[:, :-THUMBNAIL_DIM] for encoders in (gpu, cpu))
        np.testing.assert_allclose(actual, expected, atol=0.03)
    np.testing.assert_allclose(gpu.encode_text("close the window"), cpu.encode_text("close the window"), atol=0.01)


@pytest.mark.parametrize("num_critics", [2, 10])
def test_captured_updates_match_eager_ones(sources, encoder_name, num_critics):
    pretraining = pretrain_slider(sources, encoder_name, "cuda", values={"policy.num_critics": num_critics})
    trainer = open_run(sources, pretraining, "run", "first", device="cuda")
    eager, captured = (open_run(sources, pretraining, "run", device="cuda").sac for _ in range(2))
    batches = [trainer.replay.sample_batch() for _ in range(WARMUP_CALL_COUNT + 20)]
    for sac, wrap_update in ((eager, lambda update: update), (captured, CudaGraphUpdate)):
        updates = wrap_update(sac.update_critics), wrap_update(sac.update_actor)
        torch.manual_seed(0)
        for batch in batches:
            for update in updates:
                update(batch)
    torch.testing.assert_close(captured.state_dict(), eager.state_dict())
    assert captured.read_metrics() == pytest.approx(eager.read_metrics(), abs=1e-4)
    assert captured.log_temperature != trainer.sac.log_temperature


def test_resumed_run_matches_an_uninterrupted_one(sources, pretraining):
    open_run(sources, pretraining, "resumed", "first", device="cuda")
    for run in ("resumed", "uninterrupted"):
        open_run(sources, pretraining, run, "first", "second", device="cuda").publish_policy()
    resumed, uninterrupted = (load_run_tensors(sources, run)["policy"] for run in ("resumed", "uninterrupted"))
    torch.testing.assert_close(resumed, uninterrupted)


@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_run_resumes_on_the_other_device(sources, pretraining, first_device, second_device):
    open_run(sources, pretraining, "run", "first", device=first_device)
    update = open_run(sources, pretraining, "run", "first", "second", device=second_device).publish_policy()
    assert (update.version, update.update_count) == (2, 4 * pretraining.config.sac.utd_ratio)


@pytest.mark.parametrize("head", ["direct", "dsrl"])
def test_policy_trained_on_the_gpu_acts_alike_on_both_devices(sources, encoder_name, head):
    store = sources.workspace.episodes
    names = record_episodes(store, 5)
    pretraining = pretrain_reacher(sources, names, encoder_name, device="cuda", head=head, reward="reward")
    assert evaluate_policy(OfflineTrainer(pretraining, sources, "cuda")).errors
    names = record_episodes(store, FIRST_FINE_TUNING_EPISODE, "practice", 100, tick_count=6)
    trainer = open_run(sources, pretraining, "run", *names, device="cuda", instruction=REACH_INSTRUCTION)
    path = trainer.publish_policy().policy_path
    cpu_runner = make_runner(sources, path)
    cpu_runner.encoders = sources.feature_cache.encoders  # half precision needs the GPU
    gpu_runner = PolicyRunner(sources.workspace, "cuda")
    gpu_runner.use_policy(UsePolicy(path))
    observation = make_observation(sample_scene(200), purpose="practice")
    actual, expected = (runner.handle_observation(observation).actions for runner in (gpu_runner, cpu_runner))
    np.testing.assert_allclose(actual, expected, atol=0.05)
