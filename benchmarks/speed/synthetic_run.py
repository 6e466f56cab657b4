"""Opens a real online training run on synthetic episodes, so that its updates can be timed."""

import numpy as np

from benchmarks.speed import workload
from benchmarks.speed.workload import ACTION_DIM, CAMERAS, CHUNK_TICKS
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import apply_values, get_default_config
from etude_core.schema.episode_records import (
    ControllerInputs,
    EpisodeHeader,
    EpisodePurpose,
    EpisodeSummary,
    MotionRecord,
    StartCommand,
    Tick,
)
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, PositionActionSpace, RobotSpec
from etude_core.storage.episode_store import EpisodeWriter
from etude_core.transport.messages import Demonstrations, OpenRun, Pretrain
from etude_learner.data.episode_loader import EpisodeSources
from etude_learner.trainers.offline_trainer import OfflineTrainer
from etude_learner.trainers.online_trainer import OnlineTrainer

DECISIONS_PER_EPISODE = 100
MAX_STEP = 0.01  # state units per tick
JOINT_NAMES = tuple(f"joint_{axis}" for axis in range(ACTION_DIM))
ROBOT = RobotSpec(
    kind="arm",
    rate_hz=workload.RATE_HZ,
    cameras=tuple(CameraSpec(name, workload.WIDTH, workload.HEIGHT) for name in CAMERAS),
    state_names=JOINT_NAMES,
    action_space=PositionActionSpace(JOINT_NAMES, (-1.0,) * ACTION_DIM, (1.0,) * ACTION_DIM, (MAX_STEP,) * ACTION_DIM),
    chunk_ticks=CHUNK_TICKS,
    lead_ticks=3,
)
INSTRUCTION = Instruction.parse(workload.TASK)
# The baselines are matched to the layout encoder's architecture.
DEFAULT_CONFIG = get_default_config("small", "layout")


def make_training_config(hidden_dim: int | None) -> TrainingConfig:
    """Return the defaults with the workload's batch size, and with an actor step in every update, as in LeRobot."""
    values = {
        "policy.hidden_dim": hidden_dim or DEFAULT_CONFIG.policy.hidden_dim,
        "sac.batch_size": workload.BATCH_SIZE,
        "sac.actor_update_interval": 1,
        "sac.warmup_steps": 0,
        "sac.utd_ratio": 1,  # shortens the untimed updates that run while replay is filled
    }
    return apply_values(DEFAULT_CONFIG, values)


def _write_episode(
    sources: EpisodeSources, name: str, purpose: EpisodePurpose, features: np.ndarray, rng: np.random.Generator
) -> None:
    """Store a successful random walk with no video, and cache noisy copies of `features` as its frames' features."""
    step_count = DECISIONS_PER_EPISODE * CHUNK_TICKS
    poses = np.cumsum(rng.uniform(-MAX_STEP, MAX_STEP, (step_count + 2, ACTION_DIM)), 0).tolist()
    header = EpisodeHeader(episode=name, robot="arm", spec=ROBOT, generation=0, scene_seed=None, start_time=0.0)
    writer = EpisodeWriter(sources.workspace.episodes.root / name, header, record_video=False)
    for step in range(step_count + 1):
        time_s = step / ROBOT.rate_hz
        action = tuple(poses[step + 1])
        tick = Tick(
            inputs=ControllerInputs(time_s, tuple(poses[step]), time_s),
            mode="running",
            step=step,
            motion=MotionRecord("policy", action, action) if step < step_count else None,
            observed=step % CHUNK_TICKS == 0,
        )
        writer.add_tick(tick, {})
    summary = EpisodeSummary(
        episode=name,
        start=StartCommand(INSTRUCTION, purpose, "speed", step_count),
        scene_seed=None,
        outcome="success",
        termination_reason="success",
        step_count=step_count,
        duration_s=step_count / ROBOT.rate_hz,
        operator_steps=0,
    )
    writer.finalize_episode(summary)
    observed_steps = list(range(0, step_count + 1, CHUNK_TICKS))
    noise = rng.random((len(observed_steps), *features.shape))
    sources.feature_cache.put(name, observed_steps, (features + noise).astype(np.float16))


def open_synthetic_run(
    sources: EpisodeSources, features: np.ndarray, config: TrainingConfig, device: str
) -> OnlineTrainer:
    """Return a trainer whose replay holds `workload.TRANSITION_COUNT` transitions, all of successful episodes.

    `sources.workspace` must be empty. `features` [cameras, feature_dim] are those of one observation.
    """
    rng = np.random.default_rng(0)
    practice_names = [f"practice-{index}" for index in range(workload.TRANSITION_COUNT // DECISIONS_PER_EPISODE)]
    _write_episode(sources, "demonstration", "demonstration", features, rng)
    for name in practice_names:
        _write_episode(sources, name, "practice", features, rng)
    pretraining = Pretrain("policy", None, Demonstrations(["demonstration"]), steps=1, config=config)
    list(OfflineTrainer(pretraining, sources, device).run())
    request = OpenRun(run="speed", instruction=INSTRUCTION, pretraining=pretraining, seed=0, episodes=practice_names)
    return OnlineTrainer.resume(request, sources, device)
