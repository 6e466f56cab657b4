"""Runs the stages of `etude demo` in order, and builds its result."""

import time

from etude.demo import plots
from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.stages import start_simulation
from etude.ui.state import Stage, UiState, compute_success_rate
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.workspace import Workspace


def _make_heading(options: DemoOptions, config: DemoConfig) -> str:
    if options.demonstration_count:
        training_data = f"from {options.demonstration_count} demonstrations"
    elif options.task in config.training_tasks:
        training_data = "one of the demonstrated tasks"
    else:
        training_data = "in no demonstration"
    return f'"{options.instruction.text}" ({options.task}, {training_data})'


def _had_full_time_limit(episode: EpisodeSummary, config: DemoConfig) -> bool:
    """Return False for a practice episode whose time limit `--steps` reduced."""
    if episode.start.max_steps == config.max_episode_steps:
        return True
    # A Gymnasium environment's own limit is unknown, so only an episode that reached the reduced limit is excluded.
    return config.environment_reference is not None and episode.step_count < episode.start.max_steps


def run_demo(
    options: DemoOptions, config: DemoConfig, workspace: Workspace, as_json: bool
) -> tuple[str, dict[str, object]]:
    """Run or resume the demo. Return the result as text, and as the fields of the JSON output."""
    start_time = time.monotonic()
    ui_state = UiState(_make_heading(options, config))
    with start_simulation(config, workspace, options.device, ui_state, as_json) as stages:
        pretrain_request = stages.pretrain_policy(options)
        episodes_before = stages.evaluate_policy(options, "before", online_step_count=0)
        practice_episodes = stages.run_online_training(options, pretrain_request)
        step_count = sum(episode.step_count for episode in practice_episodes)
        episodes_after = stages.evaluate_policy(options, "after", step_count)

        practice_episodes = [episode for episode in practice_episodes if _had_full_time_limit(episode, config)]
        run_directory = workspace.get_run_directory(stages.plan_run(options).run_name)
        video_path = run_directory / "before-and-after.mp4"
        curve_path = run_directory / "learning-curve.png"
        with stages.event_loop.track_stage(Stage("results", "Draw the video and the curve")):
            plots.write_comparison_video(video_path, workspace.episodes, episodes_before, episodes_after)
            plots.write_learning_curve(
                path=curve_path,
                title=options.instruction.text,
                episodes_before=episodes_before,
                online_episodes=practice_episodes,
                episodes_after=episodes_after,
                step_count=step_count,
            )

    success_before = compute_success_rate(episodes_before) or 0.0
    success_after = compute_success_rate(episodes_after) or 0.0
    elapsed_s = round(time.monotonic() - start_time - stages.download_time_s, 1)
    summary_text = (
        f"Success went from {success_before:.0%} to {success_after:.0%} "
        f"in {step_count:,} steps of practice ({elapsed_s:.0f} s).\nVideo: {video_path}\nCurve: {curve_path}"
    )
    return summary_text, {
        "task": options.task,
        "instruction": options.instruction.text,
        "reward": options.reward_source,
        "seed": options.seed,
        "success_before": success_before,
        "success_after": success_after,
        "success_during": compute_success_rate(practice_episodes) or 0.0,
        "steps": step_count,
        "seconds": elapsed_s,
        "video": str(video_path),
        "curve": str(curve_path),
    }
