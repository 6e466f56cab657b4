"""The hyperparameters of training and practice. The field names are the keys of `training.toml` and `--set`.

Quantities are per decision, which is one action chunk, so that none depends on a robot's rate.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT_VERSION = 1

Preset = Literal["small", "large"]
PerceptionEncoder = Literal["keypoints", "layout"]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]
LearningRate = Annotated[float, Meta(ge=1e-7, le=0.1)]
Count = Annotated[int, Meta(ge=1, le=10**7)]
OptionalCount = Annotated[int, Meta(ge=0, le=10**7)]
BatchSize = Annotated[int, Meta(ge=8, le=4096)]
ImageSizePx = Annotated[int, Meta(ge=56, le=448, multiple_of=56)]
CropBox = Annotated[
    tuple[Fraction, Fraction, Fraction, Fraction], Meta(description="[left, top, right, bottom], each from 0 to 1")
]


class PerceptionConfig(Struct, frozen=True):
    """How camera frames become the policy's inputs."""

    encoder: PerceptionEncoder = "keypoints"
    backbone: str = ""  # a ResNet-18 in timm's format, as a hub name or a directory; empty trains a small CNN
    image_size_px: ImageSizePx = 112
    crops: dict[str, CropBox] = {}  # by camera name
    keypoints_per_camera: Annotated[int, Meta(ge=1, le=16)] = 5  # the maximum for each task
    updates: Count = 600  # for each camera
    online_updates: OptionalCount = 100  # for each camera, at each fine-tuning during practice
    batch_size: BatchSize = 32
    learning_rate: LearningRate = 0.015
    brightness_jitter: Fraction = 0.45  # the maximum absolute logarithm of the gain
    tint_jitter: Fraction = 0.15  # the same, for each color channel
    zoom_jitter: Fraction = 0.5  # the maximum logarithm of the magnification
    rotation_jitter_rad: Annotated[float, Meta(ge=0, le=3.15)] = 0.25


class PolicyConfig(Struct, frozen=True):
    """The size of the actor and the critics, and the axes that the actor controls."""

    hidden_dim: Annotated[int, Meta(ge=16, le=2048)] = 128
    num_critics: Annotated[int, Meta(ge=2, le=32)] = 2
    frozen_axes: Annotated[tuple[str, ...], Meta(description='a list of axis names, such as ["right_*"]')] = ()
    freeze_idle_axes: bool = True  # those that no demonstration moves


class IqlConfig(Struct, frozen=True):
    """Offline pretraining."""

    updates: Count = 2500
    learning_rate: LearningRate = 2e-3
    final_learning_rate_fraction: Fraction = 0.0  # of a cosine schedule
    weight_decay: Annotated[float, Meta(ge=0, le=5)] = 0.3
    expectile: Annotated[float, Meta(ge=0.5, le=0.999)] = 0.7
    awr_beta: Weight = 3.0  # the inverse temperature of the advantage weights


class SacConfig(Struct, frozen=True):
    """Online updates. `gamma`, `n_step`, `batch_size`, `tau`, dropout and perturbation apply to pretraining too."""

    gamma: Annotated[float, Meta(ge=0.5, le=0.999)] = 0.97
    n_step: Annotated[int, Meta(ge=1, le=100)] = 3
    batch_size: BatchSize = 128
    actor_learning_rate: LearningRate = 3e-4
    critic_learning_rate: LearningRate = 1e-3
    actor_dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    tau: Fraction = 0.02
    actor_ema_rate: Annotated[float, Meta(ge=1e-5, le=1)] = 0.004
    utd_ratio: Annotated[int, Meta(ge=1, le=100)] = 4  # critic updates per new decision
    actor_update_interval: Annotated[int, Meta(ge=1, le=100)] = 2  # critic updates per actor update
    warmup_steps: OptionalCount = 1000  # robot steps during which only the critics train
    initial_temperature: Annotated[float, Meta(ge=1e-6, le=10)] = 0.002
    target_entropy_per_axis: Annotated[float, Meta(ge=-10, le=1)] = -1.5
    bc_loss_weight: Weight = 0.15
    initial_bc_factor: Annotated[float, Meta(ge=1, le=100)] = 10.0  # of bc_loss_weight; it decays to 1
    bc_half_life_updates: Count = 1500
    operator_bc_weight: Weight = 2.0  # of interventions and the task's demonstrations; that of a success is up to 1
    bc_weight_decay_factor: Fraction = 0.9  # for each decision before the end of a success
    min_bc_weight: Fraction = 0.15
    pose_perturbation_std: Fraction = 0.0  # in maximum chunk displacements


class ReplayConfig(Struct, frozen=True):
    """The replay buffer and the composition of a batch."""

    capacity: Count = 20_000  # decisions; 67 minutes of motion at 0.2 s each
    success_fraction: Annotated[float, Meta(ge=0, le=0.35)] = 0.25  # of successes, and again of the task's demos
    demo_fraction: Annotated[float, Meta(ge=0, le=0.25)] = 0.125  # of every task's demos; `layout` only


class ExplorationConfig(Struct, frozen=True):
    """The schedule of the exploration noise. The last three keys apply to the `layout` encoder only."""

    min_scale: Weight = 0.8  # multiplies the actor's noise while the policy succeeds
    max_scale: Weight = 0.8  # and while it does not
    gripper_scale: Fraction = 0.0  # multiplies the noise on gripper axes
    ramp_episodes: Count = 10
    success_threshold: Annotated[int, Meta(ge=1, le=20)] = 2  # among the latest 20 episodes
    observation_bias_scale: Weight = 1.0
    failure_streak_threshold: Count = 4  # consecutive failures before successful trajectories are replayed
    trajectory_replay_probability: Fraction = 0.6


class RewardConfig(Struct, frozen=True):
    """The reward's training and its terms. The last two keys apply to the `layout` encoder only."""

    updates: Count = 500  # with more, the progress model overfits the training tasks
    success_bonus: Weight = 1.0
    progress_weight: Weight = 0.3
    intervention_penalty: Weight = 0.1
    kernel_correction: bool = True
    scene_change: bool = True


class FeatureEncoderConfig(Struct, frozen=True):
    """The frozen encoders. An empty name or 0 selects the workspace's present value, or the default in a new one."""

    image_model: str = ""  # a DINOv2 model, as a hub name or a directory
    text_model: str = ""  # a BERT sentence encoder
    image_size_px: Annotated[int, Meta(ge=0, le=448, multiple_of=28)] = 0
    layers: Annotated[int, Meta(ge=0, le=40)] = 0


class TrainingConfig(Struct, frozen=True):
    """Every hyperparameter. The defaults are the `small` preset with the `keypoints` encoder."""

    preset: Preset = "small"
    decision_period_s: Annotated[float, Meta(ge=0, le=2)] = 0.0  # 0 selects the robot's default
    perception: PerceptionConfig = PerceptionConfig()
    policy: PolicyConfig = PolicyConfig()
    iql: IqlConfig = IqlConfig()
    sac: SacConfig = SacConfig()
    replay: ReplayConfig = ReplayConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    reward: RewardConfig = RewardConfig()
    features: FeatureEncoderConfig = FeatureEncoderConfig()
