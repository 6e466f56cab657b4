"""Builds the training requests. A model's name is a hash of everything that determines its weights."""

from msgspec.structs import replace

from etude.training.instruction_augmentation import augment_demonstrations
from etude.training.names import ModelName
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import apply_values, get_default_config, list_changed_values
from etude_core.plugins.process import PluginSpec
from etude_core.schema.base_policy_spec import BasePolicySpec, PolicyHead
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Pretrain, RewardSource, TrainReward

DEFAULT_REWARD_SOURCE: RewardSource = "rewind"


def get_reward_source(model_name: str | None) -> RewardSource:
    """Return the source of the reward `model_name`, or the default if the name has none."""
    parsed_name = ModelName.parse(model_name or "")
    return (parsed_name and parsed_name.reward_source) or DEFAULT_REWARD_SOURCE


def make_reward_request(
    workspace: Workspace,
    episodes: list[EpisodeSummary],
    update_count: int,
    source: RewardSource,
    plugin: PluginSpec | None,
) -> TrainReward:
    """Return the request that trains a reward on the demonstrations `episodes`, which may be of several robots."""
    demonstrations = replace(
        augment_demonstrations(episodes),
        episodes=[episode.episode for episode in episodes if workspace.is_own_robot_episode(episode)],
        other_robot_episodes=[episode.episode for episode in episodes if not workspace.is_own_robot_episode(episode)],
    )
    image_digests = [instruction.image_digest for episode in episodes for instruction in episode.instructions]
    # `demonstrations` does not say which episode has which instruction. Other episodes add nothing, and keep the name.
    image_digests += [f"{one.episode}:{one.start.instruction.task_digest}" for one in episodes if one.is_reinstructed]
    name = ModelName.from_inputs("reward", demonstrations, update_count, plugin, image_digests, reward_source=source)
    return TrainReward(model=str(name), demonstrations=demonstrations, steps=update_count, reward_source=source)


def _compute_policy_name(
    reward: TrainReward, config: TrainingConfig, base: BasePolicySpec | None, head: PolicyHead
) -> str:
    """Hash only the values that differ from the defaults of format 1, so that its policies keep their names."""
    changes = list_changed_values(config, get_default_config("small", "layout"), pretraining_only=True)
    # The two update counts are hashed already: the reward's is in its request.
    changes = {key: changes[key] for key in sorted(changes.keys() - {"iql.updates", "reward.updates"})}
    if base and base.timeout_s.is_integer():
        base = replace(base, timeout_s=int(base.timeout_s))  # format 1 hashed `--patience 5` as 5, not 5.0
    inputs = (reward, config.iql.updates, (base, head), *([changes] if changes else []))
    return str(ModelName.from_inputs("policy", *inputs))


def make_pretrain_request(
    reward: TrainReward, config: TrainingConfig, base: BasePolicySpec | None, head: PolicyHead
) -> Pretrain:
    """Return the request that pretrains a policy on the demonstrations of `reward`."""
    return Pretrain(
        model=_compute_policy_name(reward, config, base, head),
        reward=reward.model,
        demonstrations=reward.demonstrations,
        steps=config.iql.updates,
        base=base,
        head=head,
        config=config,
    )


def derive_layout_request(request: Pretrain, config: TrainingConfig) -> Pretrain:
    """Return `request`, whose config is `config`, with the layout encoder's defaults under the user's changed values.

    The model has the name that `etude train --set perception.encoder=layout` gives it.
    """
    changes = list_changed_values(config, get_default_config(config.preset, config.perception.encoder))
    layout_config = apply_values(get_default_config(config.preset, "layout"), changes)
    if request.reward is None:
        name = str(ModelName.from_inputs("policy", request.model, "layout"))
    else:
        reward = TrainReward(
            model=request.reward,
            demonstrations=request.demonstrations,
            steps=config.reward.updates,
            reward_source=get_reward_source(request.reward),
        )
        name = _compute_policy_name(reward, layout_config, request.base, request.head)
    return replace(request, model=name, config=layout_config)
