"""Resolves the hyperparameters of a demo run, and derives the names of its models from them."""

from dataclasses import dataclass, replace

from etude.demo.config import DemoConfig, DemoOptions, make_digest_suffix
from etude_core.config.training_config import PerceptionEncoder, TrainingConfig
from etude_core.config.training_settings import TrainingSettings, list_changed_values
from etude_core.storage.workspace import Workspace

_REWARD_KEY_PREFIXES = ("decision_period_s", "features.", "reward.updates")


@dataclass(frozen=True)
class RunPlan:
    training_config: TrainingConfig
    reward_name: str | None  # None with the sparse reward
    policy_name: str
    run_name: str


def plan_run(
    options: DemoOptions, config: DemoConfig, settings: TrainingSettings, workspace: Workspace, learner_device: str
) -> RunPlan:
    """Return the run's config and names. Each name ends in a hash of the non-default values that affect it."""
    encoder: PerceptionEncoder = "keypoints" if config.is_single_task and not options.instruction.images else "layout"
    update_counts = {"iql": {"updates": config.policy_updates}, "reward": {"updates": config.reward_updates}}
    defaults = replace(settings, file_table={} if config.is_single_task else update_counts, assignments=())
    overrides = replace(defaults, assignments=(settings.file_table, *settings.assignments))
    default_config = defaults.resolve_config("cpu", encoder)
    simulator_values = dict(config.simulator_options)

    def make_plan(device: str) -> RunPlan:
        training_config = overrides.resolve_config(device, encoder)
        run_values = list_changed_values(training_config, default_config)
        policy_values = list_changed_values(training_config, default_config, pretraining_only=True)
        reward_values = {key: value for key, value in policy_values.items() if key.startswith(_REWARD_KEY_PREFIXES)}
        model_name = f"{options.reward_source}{options.model_name_suffix}"
        reward_name = f"reward-{model_name}{make_digest_suffix(simulator_values | reward_values)}"
        return RunPlan(
            training_config=training_config,
            reward_name=None if options.reward_source == "sparse" else reward_name,
            policy_name=f"policy-{model_name}{make_digest_suffix(simulator_values | policy_values)}",
            run_name=f"{options.run_name}{make_digest_suffix(simulator_values | run_values)}",
        )

    # A policy that was pretrained with one device's default preset keeps that preset on another device.
    plans = [make_plan(device) for device in (learner_device, "cpu", "cuda")]
    return next((plan for plan in plans if workspace.get_model_path(plan.policy_name).exists()), plans[0])
