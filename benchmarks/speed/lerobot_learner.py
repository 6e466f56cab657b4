"""LeRobot's SAC and replay buffer, assembled as in its learner. An update is one critic step and one actor step."""

import json
import tempfile
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import make_pre_post_processors
from lerobot.policies.gaussian_actor.configuration_gaussian_actor import (
    ActorNetworkConfig,
    CriticNetworkConfig,
    GaussianActorConfig,
)
from lerobot.policies.gaussian_actor.modeling_gaussian_actor import GaussianActorPolicy
from lerobot.rl import OnlineOfflineMixer, ReplayBuffer, RLTrainer, SACAlgorithm, SACAlgorithmConfig

from benchmarks.speed import workload
from benchmarks.speed.workload import ACTION_DIM

STATE_KEY = "observation.state"
IMAGE_SIZE_PX = 128  # as its HIL-SERL guide advises
PIXEL_INPUTS = {
    f"observation.images.{camera}": PolicyFeature(FeatureType.VISUAL, (3, IMAGE_SIZE_PX, IMAGE_SIZE_PX))
    for camera in workload.CAMERAS
}
PIXEL_INPUTS[STATE_KEY] = PolicyFeature(FeatureType.STATE, (ACTION_DIM,))
PIXEL_UPDATE_COUNTS = {"cpu": 2, "cuda": workload.UPDATE_COUNT}  # on a CPU, each takes many seconds


def _make_replay_buffer(device: str, inputs: dict[str, Any]) -> Any:
    replay = ReplayBuffer(workload.TRANSITION_COUNT, device, list(inputs), storage_device=device, optimize_memory=True)
    for _ in range(workload.TRANSITION_COUNT):
        observation = {name: torch.rand(1, *feature.shape) for name, feature in inputs.items()}
        replay.add(observation, 2 * torch.rand(1, ACTION_DIM) - 1, 0.0, observation, done=False, truncated=False)
    return replay


def _make_trainer(device: str, inputs: dict[str, Any], hidden_dims: list[int], **options: Any) -> Any:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True  # the fastest its learner allows
    statistics = {name: {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]} for name in inputs}
    for name, size in ((STATE_KEY, inputs[STATE_KEY].shape[0]), ("action", ACTION_DIM)):
        statistics[name] = {"min": [-1.0] * size, "max": [1.0] * size}
    config = GaussianActorConfig(
        device=device,
        storage_device=device,
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTION_DIM,))},
        dataset_stats=statistics,
        actor_network_kwargs=ActorNetworkConfig(hidden_dims),
        **options,
    )
    sac = SACAlgorithmConfig.from_policy_config(config)
    sac.critic_network_kwargs = CriticNetworkConfig(hidden_dims)
    sac.temperature_init = 0.01
    sac.use_backup_entropy = False  # as in Etude
    algorithm = SACAlgorithm(GaussianActorPolicy(config).to(device).train(), sac)
    preprocessor, _ = make_pre_post_processors(config, dataset_stats=statistics)
    return RLTrainer(
        algorithm,
        OnlineOfflineMixer(_make_replay_buffer(device, inputs)),
        workload.BATCH_SIZE,
        preprocessor=preprocessor,
    )


def measure_sac_update(device: str, architecture: str) -> float:
    """Return the median ms of an update from states.

    LeRobot's state encoder is the first of the two hidden layers. Its networks share it, which saves computation.
    """
    sizes = json.loads(architecture)
    inputs = {STATE_KEY: PolicyFeature(FeatureType.STATE, (sizes["inputs"],))}
    trainer = _make_trainer(device, inputs, [sizes["width"]], latent_dim=sizes["width"])
    return workload.measure_median_ms(trainer.training_step, workload.UPDATE_COUNT)


def measure_sac_update_pixels(device: str) -> float:
    """Return the median ms of an update from two cameras.

    The frozen encoder is an untrained ResNet-10 from transformers, which needs no download and no remote code.
    """
    from transformers import ResNetConfig, ResNetModel

    with tempfile.TemporaryDirectory() as directory:
        resnet_config = ResNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], layer_type="basic")
        ResNetModel(resnet_config).save_pretrained(directory)
        trainer = _make_trainer(device, PIXEL_INPUTS, [workload.HIL_SERL_HIDDEN_DIM] * 2, vision_encoder_name=directory)
    # Its batch norms then gather no statistics, and so cost no more than the group norms of HIL-SERL's encoder.
    trainer.algorithm.policy.encoder_critic.image_encoder.eval()
    return workload.measure_median_ms(trainer.training_step, PIXEL_UPDATE_COUNTS[device])


def measure_replay_bytes() -> float:
    """Return the replay buffer's bytes per transition with two cameras."""
    replay = _make_replay_buffer("cpu", PIXEL_INPUTS)
    tensors = [
        *replay.states.values(),
        *(attribute for attribute in vars(replay).values() if isinstance(attribute, torch.Tensor)),
    ]
    return sum(tensor.nbytes for tensor in tensors) / len(replay)


if __name__ == "__main__":
    workload.run_named_function(measure_sac_update, measure_sac_update_pixels, measure_replay_bytes)
