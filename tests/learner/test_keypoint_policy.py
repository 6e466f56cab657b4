"""A keypoint policy on the reaching task: what it locates, how it acts, and how practice fine-tunes its detector."""

import itertools
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

from etude_core.encoders.frame_cache import preprocess_frames
from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.transport.messages import Demonstrations, Pretrain
from etude_learner.perception.keypoint_fitting import FIRST_FINE_TUNING_EPISODE
from etude_learner.perception.object_discovery import MAX_POINTS_PER_RIGID_BODY
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.policy_evaluation import evaluate_policy
from etude_policy.export.onnx_export import export_to_onnx
from etude_policy.models.keypoint_detector import ResNetTrunk
from tests.support.reaching_task import (
    HOME_STATE,
    REACH_INSTRUCTION,
    SIZE_PX,
    Scene,
    apply_action,
    make_observation,
    make_runner,
    pretrain_reacher,
    record_episodes,
    sample_scene,
)
from tests.support.trainer_factory import load_policy, load_run_tensors, make_config, make_sources, open_run

pytestmark = pytest.mark.e2e

POLICY_PATH = "models/policy.safetensors"
UNSEEN_SEEDS = range(500, 510)
UNSEEN_LIGHTS = ((0.7, 0.7, 0.75), (1.3, 1.25, 1.2))


@pytest.fixture(scope="module")
def trained(tiny_encoder, tmp_path_factory):
    """The sources and the request of a policy that is trained long enough to reach the target."""
    root = tmp_path_factory.mktemp("reaching")
    sources = make_sources(Encoders(tiny_encoder, root / "cache", "cpu"), root)
    values = {"perception.updates": 240, "perception.batch_size": 16, "sac.batch_size": 64, "policy.hidden_dim": 64}
    return sources, pretrain_reacher(sources, record_episodes(sources.workspace.episodes, 16), values=values, steps=600)


def detect_keypoints(encoder, frames):
    """Return the keypoints [frame, keypoint, 3] of the only camera."""
    size_px = encoder.detector.spec.image_size_px
    inputs = np.array([preprocess_frames({"Top": frame}, size_px, {}) for frame in frames])
    return encoder.detector.detect_keypoints(inputs, 0)[:, 0]


def find_nearest_keypoint(keypoints, positions):
    """Return the index of the keypoint that is nearest to `positions` [frame, 2] on average."""
    return abs(keypoints[..., :2] - positions[:, None]).mean((0, 2)).argmin()


@pytest.mark.parametrize("light", UNSEEN_LIGHTS)
def test_detector_locates_objects_in_unseen_layouts_under_other_light(trained, light):
    encoder = load_policy(trained[0], POLICY_PATH).observation_encoder
    scenes = [Scene(sample_scene(seed).positions, np.array(light)) for seed in UNSEEN_SEEDS]
    keypoints = detect_keypoints(encoder, [scene.render_frame() for scene in scenes])
    is_active = encoder.detector.is_active[0, 0].numpy()
    assert not keypoints[:, ~is_active].any()
    for square_index in range(2):
        positions = np.array([scene.positions[square_index] for scene in scenes])
        points = keypoints[:, find_nearest_keypoint(keypoints, positions)]
        assert points[:, 2].min() > 0.5
        assert abs(points[:, :2] - positions).max() * SIZE_PX / 2 < 4


def test_hidden_keypoint_falls_back_to_its_first_position(trained):
    """It hides the second square. Every demonstration ends on the first, whose keypoint then follows the arm."""
    encoder = load_policy(trained[0], POLICY_PATH).observation_encoder
    scene = Scene(np.array([[0.5, 0.25], [-0.5, 0.25]]), np.ones(3))
    keypoints = torch.tensor(detect_keypoints(encoder, [scene.render_frame(), scene.render_frame(scene.positions[1])]))
    point_index = find_nearest_keypoint(keypoints[:1].numpy(), scene.positions[1:])
    assert keypoints[1, point_index, 2] < 0.1 < 0.9 < keypoints[0, point_index, 2]
    visual = encoder.encode_keypoints(0, keypoints[0, None], keypoints[:, None]).view(2, -1, 3)
    first_position, hidden_position = visual[:, point_index, :2] * encoder.position_scale
    torch.testing.assert_close(hidden_position, first_position, rtol=0, atol=0.05)


@pytest.mark.parametrize("is_target_moved", [False, True])
def test_policy_reaches_the_present_position_of_the_target(trained, is_target_moved):
    runner = make_runner(trained[0])
    distances = []
    for seed in UNSEEN_SEEDS:
        scene = sample_scene(seed)
        state = np.array(HOME_STATE)
        if is_target_moved:  # the episode starts with the two squares exchanged
            runner.handle_observation(make_observation(Scene(scene.positions[::-1], scene.light), state, str(seed)))
        path = []
        for step in range(0, 20, 2):
            for action in runner.handle_observation(make_observation(scene, state, str(seed), step=step)).actions:
                state = apply_action(state, action)
                path.append(state[:2])
        # A moved target that the arm hides can fall back to its first position, so the closest approach counts.
        distances.append(np.linalg.norm(scene.positions[0] - path[0 if is_target_moved else -1 :], axis=1).min())
    assert np.median(distances) < 0.15  # the two squares are at least 0.36 apart


def test_held_out_error_is_lowest_with_the_right_frames(trained):
    sources, pretraining = trained
    report = evaluate_policy(OfflineTrainer(pretraining, sources, "cpu"))
    assert 2 <= report.keypoint_counts["Top"] <= 2 * MAX_POINTS_PER_RIGID_BODY
    assert report.errors.episode_count == 3
    assert report.errors.policy < 0.7 * min(report.errors.other_frames, report.errors.mean_action)


def open_reaching_run(sources, pretraining, run, names, **fields):
    return open_run(sources, pretraining, run, *names, instruction=REACH_INSTRUCTION, **fields)


@pytest.fixture
def practice_names(sources):
    return record_episodes(sources.workspace.episodes, FIRST_FINE_TUNING_EPISODE + 1, "practice", 100, tick_count=4)


@pytest.mark.parametrize("demo_count", [1, 4], ids=["discovery", "fine-tuning"])
def test_resumed_run_equals_an_uninterrupted_one_across_a_fine_tuning(sources, practice_names, demo_count):
    pretraining = pretrain_reacher(sources, record_episodes(sources.workspace.episodes, demo_count, tick_count=4))
    for count in (FIRST_FINE_TUNING_EPISODE - 1, FIRST_FINE_TUNING_EPISODE):
        open_reaching_run(sources, pretraining, "resumed", practice_names[:count])
    for run in ("resumed", "uninterrupted"):
        open_reaching_run(sources, pretraining, run, practice_names).publish_policy()
    resumed, uninterrupted = (load_run_tensors(sources, run) for run in ("resumed", "uninterrupted"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    key = "senses.detector.networks.0.head.weight"
    assert not torch.equal(resumed["policy"][key], load_file(sources.workspace.root / POLICY_PATH)[key])


@pytest.mark.parametrize("head", ["direct", "dsrl"])
def test_keypoint_that_is_discovered_in_practice_does_not_change_the_action(sources, practice_names, head):
    pretraining = pretrain_reacher(sources, record_episodes(sources.workspace.episodes, 1), head=head)
    config = make_config("keypoints", {"sac.warmup_steps": 1000})  # the actor gets no update
    update = open_reaching_run(sources, pretraining, "run", practice_names, config=config).publish_policy()
    paths = (POLICY_PATH, update.policy_path)
    assert [load_policy(sources, path).observation_encoder.detector.is_active.any() for path in paths] == [False, True]
    observation = make_observation(sample_scene(500))
    before, after = (make_runner(sources, path).handle_observation(observation).actions for path in paths)
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_fine_tuning_continues_if_the_files_of_episodes_are_gone(sources, practice_names):
    store = sources.workspace.episodes
    pretraining = pretrain_reacher(sources, record_episodes(store, 1, tick_count=4))
    trainer = open_reaching_run(sources, pretraining, "run", practice_names[: FIRST_FINE_TUNING_EPISODE - 1])
    shutil.rmtree(sources.workspace.cache_directory / "frames")
    shutil.rmtree(store.root / practice_names[0])
    store.list_video_paths(practice_names[1])[0].unlink()
    trainer.train_on_episode(practice_names[FIRST_FINE_TUNING_EPISODE - 1])
    assert trainer.publish_policy().version == len(trainer.replay.episodes) == FIRST_FINE_TUNING_EPISODE
    assert trainer.policy.observation_encoder.detector.is_active.any()


def test_interrupted_pretraining_equals_an_uninterrupted_one(sources):
    names = record_episodes(sources.workspace.episodes, 4, tick_count=4)
    request = Pretrain("resumed", None, Demonstrations(names), 110, config=make_config("keypoints"))
    assert next(OfflineTrainer(request, sources, "cpu").run()) < request.steps
    for model in ("resumed", "uninterrupted"):
        pretrain_reacher(sources, names, steps=request.steps, model=model)
    tensors = [load_file(sources.workspace.get_model_path(model)) for model in ("resumed", "uninterrupted")]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def make_resnet18_tensors():
    """Return random tensors with the names and shapes of the first stages and the classifier of timm's ResNet-18."""
    torch.manual_seed(1)
    convolutions = {
        ("conv1", "bn1"): (64, 3, 7, 7),
        ("layer2.0.downsample.0", "layer2.0.downsample.1"): (128, 64, 1, 1),
    }
    for stage, block, index in itertools.product((1, 2), (0, 1), (1, 2)):
        input_channels = 64 if (block, index) == (0, 1) else 64 * stage
        prefix = f"layer{stage}.{block}"
        convolutions[f"{prefix}.conv{index}", f"{prefix}.bn{index}"] = (64 * stage, input_channels, 3, 3)
    tensors = {"fc.weight": torch.randn(10, 512)}
    for (convolution, norm), shape in convolutions.items():
        tensors[f"{convolution}.weight"] = 0.05 * torch.randn(shape)
        tensors[f"{norm}.num_batches_tracked"] = torch.tensor(100)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = 0.5 + torch.rand(shape[0])
    return tensors


def test_resnet_trunk_loads_a_timm_checkpoint_trains_acts_and_exports(sources, tmp_path):
    tensors = make_resnet18_tensors()
    save_file(tensors, tmp_path / "model.safetensors")
    values = {"perception.backbone": str(tmp_path), "perception.updates": 2, "perception.learning_rate": 1e-4}
    pretrain_reacher(sources, record_episodes(sources.workspace.episodes, 4, tick_count=4), values=values)
    policy = load_policy(sources, POLICY_PATH)
    trunk = policy.observation_encoder.detector.networks[0].trunk
    assert isinstance(trunk, ResNetTrunk)
    assert all(0 < (value - tensors[name]).abs().max() < 1e-3 for name, value in trunk.named_parameters())

    observation = make_observation(sample_scene(500))
    session = onnxruntime.InferenceSession(export_to_onnx(policy, sources.feature_cache.encoders, REACH_INSTRUCTION))
    (frame,) = preprocess_frames(observation.images, 56, {})
    state = np.array(observation.state, np.float32)
    (actions,) = session.run(None, {"first.Top": frame, "image.Top": frame, "state": state, "pose": state})
    np.testing.assert_allclose(actions, make_runner(sources).handle_observation(observation).actions, atol=1e-3)


@pytest.mark.parametrize("defect", ["missing", "corrupt", "other architecture"])
def test_unusable_backbone_is_named(sources, tmp_path, defect):
    if defect == "corrupt":
        (tmp_path / "model.safetensors").write_bytes(b"not a checkpoint")
    elif defect == "other architecture":
        save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    names = record_episodes(sources.workspace.episodes, 1, tick_count=4)
    with pytest.raises(EtudeError, match=r"perception\.backbone is"):
        pretrain_reacher(sources, names, values={"perception.backbone": str(tmp_path)})
