"""`etude train`: trains the reward and pretrains the policy, and prints the policy's held-out evaluation."""

from argparse import Namespace

import msgspec

from etude.cli.output import print_result
from etude.training.options import TrainingOptions
from etude.training.pipeline import TrainingResult, train_models
from etude_core.storage.workspace import Workspace


def _describe_result(result: TrainingResult) -> str:
    lines = ["The reward and the policy are trained."]
    if errors := result.held_out_errors:
        lines += [
            f"Mean action error on {errors.episode_count} held-out demonstration(s), relative to the maximum speed:",
            f"  {errors.policy:6.1%}  the policy",
            f"  {errors.other_frames:6.1%}  the policy, given another episode's frames",
            f"  {errors.mean_action:6.1%}  always the mean action",
            "The first should be the lowest. Near the second, the policy ignores the cameras; "
            "near the third, it has learned little.",
        ]
    elif not result.warning:
        lines.append("There are too few demonstrations to hold any out, so the action error is not measured.")
    if result.keypoint_counts:
        lines.append("Keypoints: " + ", ".join(f"{count} in {name}" for name, count in result.keypoint_counts.items()))
    if result.attention_path:
        lines.append(f"What the policy attends to: {result.attention_path}")
    if result.warning:
        lines.append(f"Warning: {result.warning}")
    return "\n".join(lines)


def run(arguments: Namespace) -> None:
    """Train with the options in `arguments`, and print the result."""
    options = TrainingOptions(
        part=arguments.part,
        updates=arguments.updates,
        assignments=arguments.set,
        device=arguments.device,
        head=arguments.head,
        base=arguments.base,
        base_inputs=dict(arguments.input),
        base_timeout_s=arguments.base_timeout_s,
        reward=arguments.reward,
        python=arguments.python,
    )
    result = train_models(arguments.workspace, options, arguments.json)
    if result.policy is None:
        print_result(arguments, "The reward is trained.", "train policy", reward=result.reward)
        return
    print_result(
        arguments,
        _describe_result(result),
        "practice" if Workspace(arguments.workspace).rig_config_path.exists() else "serve policy",
        reward=result.reward,
        policy=result.policy,
        held_out_errors=msgspec.to_builtins(result.held_out_errors),
        keypoint_counts=result.keypoint_counts,
        attention=str(result.attention_path) if result.attention_path else None,
        warning=result.warning,
    )
