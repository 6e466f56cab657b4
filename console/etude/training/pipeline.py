"""Trains a workspace's reward and policy on its demonstrations. `etude train` and `etude.train` both call it."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from etude.services.event_loop import EventLoop, start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.sync.workspace_sync import open_synced_workspace
from etude.training import runs
from etude.training.options import TrainingOptions, resolve_config, resolve_policy_kind, resolve_reward_kind
from etude.training.requests import make_pretrain_request, make_reward_request
from etude.ui.keyboard import Keyboard
from etude.ui.state import Stage, UiState
from etude_core.config.training_settings import TrainingSettings
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    EpisodeScores,
    ErrorReply,
    EvaluatePolicy,
    HeldOutErrors,
    PolicyReport,
    Pretrain,
    ScoreEpisode,
)
from etude_core.transport.sockets import expect_reply

NO_KEYPOINTS_WARNING = (
    "No camera has a keypoint, so the policy cannot locate objects. "
    "Record at least 3 demonstrations with the objects in different positions."
)


@dataclass(frozen=True)
class TrainingResult:
    """The names of the trained models, and the policy's evaluation on held-out demonstrations."""

    reward: str
    policy: str | None = None  # None if only the reward was trained
    held_out_errors: HeldOutErrors | None = None  # None with too few demonstrations to hold any out
    keypoint_counts: dict[str, int] = field(default_factory=dict)  # by camera; empty with the layout encoder
    attention_path: Path | None = None  # a PNG of demonstration frames, with the points that the policy locates
    warning: str | None = None


def _require_demonstrations(workspace: Workspace, options: TrainingOptions) -> list[EpisodeSummary]:
    episodes = workspace.list_demonstrations()
    if not episodes or (options.part != "reward" and not any(map(workspace.is_own_robot_episode, episodes))):
        qualifier = " of this robot" if episodes else ""
        raise EtudeError(
            f"{workspace.root} has no successful demonstration{qualifier}; run `etude record` or `etude import` first."
        )
    return episodes


def _evaluate_policy(event_loop: EventLoop, request: Pretrain, reward_name: str) -> TrainingResult:
    """Cross-validate the pretraining, and write its attention image. A failure is a warning: the policy is usable."""
    with event_loop.track_stage(Stage("validation", "Evaluate on held-out demonstrations")):
        reply = event_loop.clients.wait_for_reply("learner", EvaluatePolicy(request))
    if isinstance(reply, ErrorReply):
        return TrainingResult(reward_name, request.model, warning=f"The held-out evaluation failed: {reply.reason}")
    report = expect_reply(reply, PolicyReport)
    attention_path = None
    if report.attention_png:
        attention_path = event_loop.workspace.get_model_path(request.model).with_suffix(".png")
        write_atomically(attention_path, report.attention_png)
    lacks_keypoints = bool(report.keypoint_counts) and not any(report.keypoint_counts.values())
    return TrainingResult(
        reward=reward_name,
        policy=request.model,
        held_out_errors=report.errors,
        keypoint_counts=report.keypoint_counts,
        attention_path=attention_path,
        warning=NO_KEYPOINTS_WARNING if lacks_keypoints else None,
    )


def train_models(workspace_root: Path, options: TrainingOptions, as_json: bool = False) -> TrainingResult:
    """Train the reward and then the policy, in service processes or on a paired host, and show their progress.

    A model that is already trained from the same inputs is reused. Invalid options raise `EtudeError` before any
    service starts.
    """
    settings = TrainingSettings.load(workspace_root, options.assignments)
    workspace = open_synced_workspace(workspace_root)
    episodes = _require_demonstrations(workspace, options)
    instructions = [instruction for episode in episodes for instruction in episode.instructions]
    base, head = resolve_policy_kind(options, workspace)
    reward_source, reward_plugin = resolve_reward_kind(options, workspace)
    previous_reward_updates = runs.get_latest_reward_update_count(workspace) if options.part == "policy" else None
    resolve_device_config = partial(
        resolve_config,
        options,
        settings,
        has_image_instructions=any(instruction.images for instruction in instructions),
        previous_reward_updates=previous_reward_updates,
    )
    cpu_config = resolve_device_config("cpu")  # validates the options; the learner's device is not known yet

    task_count = len({instruction.encoder_text for instruction in instructions})
    heading = f"Training on {len(episodes)} demonstrations of {task_count} task(s)"
    ui_state = UiState(f"{heading}, to correct {base.source}" if base else heading)
    with start_event_loop(workspace, options.device, SERVER_MODULES, ui_state, Keyboard({}), as_json) as event_loop:
        event_loop.initialize_services(features=cpu_config.features)
        config = resolve_device_config(ui_state.devices["learner"])
        reward = make_reward_request(workspace, episodes, config.reward.updates, reward_source, reward_plugin)
        if reward_plugin:
            workspace.set_reward_plugin(reward.model, reward_plugin)
        event_loop.train_model(reward)
        if reward_plugin:  # a plugin that fails must not become the latest reward
            event_loop.clients.call("reward", ScoreEpisode(reward.model, episodes[0].episode), EpisodeScores)
        is_reusable = options.part == "reward" or previous_reward_updates is not None
        runs.set_latest_reward(workspace, reward.model, reward.steps if is_reusable else None)
        result = TrainingResult(reward.model)
        if options.part != "reward":
            pretraining = make_pretrain_request(reward, config, base, head)
            event_loop.train_model(pretraining)
            runs.set_latest_pretraining(workspace, pretraining)
            result = _evaluate_policy(event_loop, pretraining, reward.model)
        event_loop.clients.wait_for_sync()
    return result
