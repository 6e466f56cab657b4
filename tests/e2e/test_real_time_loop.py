"""The whole loop on a real clock: two cameras, 12 absolute joint targets and 100 ms of policy latency."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from etude.services.event_loop import start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.session.episode_runner import EpisodeRunner
from etude.session.learner_coordinator import LearnerCoordinator
from etude.training.runs import TrainingRun
from etude.ui.keyboard import Keyboard, KeyPress
from etude.ui.state import Stage, UiState
from etude_core.config.rig_config import RigConfig
from etude_core.encoders.runtime import Encoders
from etude_core.storage.calibration_store import JointPose
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Acknowledgment, Demonstrations, Pretrain, TrainReward, UseReward
from etude_learner.data.trajectory import Trajectory
from etude_policy.models.policy import Policy
from etude_robot.control.journal_replay import replay_journal
from tests.support.factories import BIMANUAL, INSTRUCTION, make_start_command
from tests.support.reference_actions import compute_learner_velocities

STEP_COUNT = 54


@pytest.fixture(scope="module")
def real_time_run(tiny_encoder, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("workspace"))
    fake_modules = {
        "policy": "tests.support.fakes.slow_policy",
        "learner": "tests.support.fakes.slow_learner",
        "robot": "tests.support.fakes.bimanual_robot",
    }
    ui_state = UiState()
    keyboard = Keyboard({})
    workspace.calibration_store.write("home", JointPose(dict.fromkeys(BIMANUAL.state_names, 0.0)))

    def press_prompted_key():
        if ui_state.prompt.startswith("Press Enter") and keyboard.external_presses.empty():
            keyboard.external_presses.put(KeyPress("go", "terminal"))
        elif ui_state.prompt == "Label the episode" and ui_state.robot_mode == "awaiting_label":
            action = "success" if ui_state.robot_status.step < STEP_COUNT else "failure"
            keyboard.external_presses.put(KeyPress(action, "terminal"))
            ui_state.robot_status = None

    def run_episodes(requests, summaries, listeners=()):
        runner = EpisodeRunner(event_loop, RigConfig("koch"), summaries, listeners=listeners)
        with (
            event_loop.track_stage(Stage("episodes", "Episodes", episodes=summaries)),
            event_loop.subscribe(on_tick=runner.handle_tick, on_key_press=runner.state_machine.handle_key),
            event_loop.subscribe(on_tick=press_prompted_key),
        ):
            runner.run_episodes(requests)
        return [workspace.episodes.load(summary.episode) for summary in summaries]

    modules = SERVER_MODULES | fake_modules
    with start_event_loop(workspace, "cpu", modules, ui_state, keyboard, as_json=True) as event_loop:
        event_loop.initialize_services(tiny_encoder)
        demonstration_episodes = run_episodes(
            [make_start_command("demonstration", step_count) for step_count in (30, 36)], []
        )
        demonstrations = Demonstrations([episode.summary.episode for episode in demonstration_episodes])
        event_loop.train_model(TrainReward("reward", demonstrations, 10))
        event_loop.clients.call("reward", UseReward("reward"), Acknowledgment)
        run = TrainingRun(workspace, INSTRUCTION, Pretrain("policy", "reward", demonstrations, 100))
        event_loop.train_model(run.pretrain_request)
        practice_summaries = []
        learner = LearnerCoordinator(event_loop, run, practice_summaries)
        learner.open_run()
        requests = [make_start_command("practice", STEP_COUNT, seed) for seed in range(4)]
        practice_episodes = run_episodes(requests, practice_summaries, listeners=[learner])
        learner.submit_episodes()
        event_loop.clients.wait_until(lambda: ui_state.policy.startswith("version 4"))
        (evaluation_episode,) = run_episodes([make_start_command("evaluation", STEP_COUNT)], [])

    return SimpleNamespace(
        workspace=workspace,
        run=run,
        ui_state=ui_state,
        demonstrations=demonstration_episodes,
        practice=practice_episodes,
        evaluation=evaluation_episode,
    )


def test_operator_labels_are_stored(real_time_run):
    assert [episode.summary.outcome for episode in real_time_run.demonstrations + real_time_run.practice] == [
        "success"
    ] * 2 + ["failure"] * 4


def test_control_loop_does_not_block_on_inference(real_time_run):
    for episode in real_time_run.practice:
        sources = [tick.motion.source for tick in episode.ticks if tick.motion]
        assert sources[: BIMANUAL.lead_ticks] == ["rest"] * BIMANUAL.lead_ticks
        assert sources.count("policy") > STEP_COUNT / 2
        # 100 ms is three ticks, which ran during inference.
        latency_ticks = [
            tick.step - chunk.first_step + BIMANUAL.lead_ticks
            for tick in episode.ticks
            for chunk in tick.inputs.scheduled_chunks
        ]
        assert np.median(latency_ticks) >= 3


def test_control_loop_does_not_block_on_the_learner(real_time_run):
    versions = [
        [chunk.policy_version for tick in episode.ticks for chunk in tick.inputs.scheduled_chunks]
        for episode in real_time_run.practice
    ]
    assert versions[2][0] == 0  # in lock-step, the third episode would have waited for the first to be learned
    assert all(earlier <= later for earlier, later in itertools.pairwise(itertools.chain(*versions)))
    assert versions[-1][-1] > 0
    assert {
        chunk.policy_version for tick in real_time_run.evaluation.ticks for chunk in tick.inputs.scheduled_chunks
    } == {4}


def test_step_limit_holds_with_a_distant_leader(real_time_run):
    for episode in real_time_run.demonstrations + real_time_run.practice:
        path = np.vstack([episode.ticks[0].inputs.state, episode.sent_actions])
        assert 0 < np.abs(np.diff(path, axis=0)).max() <= BIMANUAL.action_space.max_step[0] + 1e-12


def test_every_frame_of_both_cameras_is_recorded(real_time_run):
    for camera in BIMANUAL.cameras:
        shapes = [image.shape for _, image in real_time_run.evaluation.iter_images(camera.name)]
        assert len(shapes) > STEP_COUNT
        assert set(shapes) == {(camera.height, camera.width, 3)}


def test_journals_replay_to_the_same_commands(real_time_run):
    for episode in real_time_run.demonstrations + real_time_run.practice:
        assert replay_journal(episode) == [tick.motion for tick in episode.ticks]


def test_live_episodes_are_scored(real_time_run):
    assert len(real_time_run.ui_state.progress_history) >= STEP_COUNT // BIMANUAL.chunk_ticks


def test_served_actions_match_the_learner(real_time_run, tiny_encoder):
    encoders = Encoders(tiny_encoder, real_time_run.workspace.cache_directory, "cpu")
    policy = Policy.load(real_time_run.workspace.root / real_time_run.run.require_version_path(4), tiny_encoder)
    trajectory = Trajectory.from_episode(real_time_run.evaluation)
    velocities = compute_learner_velocities(policy, real_time_run.evaluation, real_time_run.workspace, encoders)
    chunks = [chunk for tick in real_time_run.evaluation.ticks for chunk in tick.inputs.scheduled_chunks]
    matches = [
        np.allclose(
            chunk.actions,
            policy.spec.robot.action_space.make_action_chunk(velocity.numpy(), pose, BIMANUAL.chunk_ticks),
            atol=1e-6,
        )
        for chunk, velocity, pose in zip(chunks, velocities[:-1], trajectory.poses, strict=False)
    ]
    # On a busy machine a chunk can come so late that the next decision's committed pose lacks it.
    assert sum(matches) >= len(matches) - 2 > 2


def test_exploration_stays_within_the_demonstrated_bounds(real_time_run):
    demonstrated_actions = np.vstack([episode.sent_actions for episode in real_time_run.demonstrations])
    max_demonstrated_step = max(
        np.abs(np.diff(episode.sent_actions, axis=0)).max() for episode in real_time_run.demonstrations
    )
    for episode in real_time_run.practice:
        # Checked on the chunks, since the arm catches up with a late one as fast as the safety filter allows.
        chunks = [chunk.actions for tick in episode.ticks for chunk in tick.inputs.scheduled_chunks]
        assert np.abs(np.diff(chunks, axis=1)).max() <= 1.3 * max_demonstrated_step + 1e-9
        assert (
            demonstrated_actions.min() - 0.1 - 1e-9
            <= episode.sent_actions.min()
            <= episode.sent_actions.max()
            <= demonstrated_actions.max() + 0.1 + 1e-9
        )
