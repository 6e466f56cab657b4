"""Synthetic scenes of colored squares on a textured table, and a robot whose gray arm reaches for the red one.

Positions are x and y in [-1, 1], in which a frame spans the table.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from etude_core.schema.episode_records import (
    ControllerInputs,
    EpisodeHeader,
    EpisodeSummary,
    MotionRecord,
    StartCommand,
    Tick,
)
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import CameraSpec, DeltaActionSpace, RobotSpec
from etude_core.transport.messages import Demonstrations, EndOfEpisode, Observation, Pretrain, UsePolicy
from etude_policy.inference.policy_runner import PolicyRunner
from tests.support.trainer_factory import make_config, pretrain_policy

SIZE_PX = 112
SQUARE_RADIUS_PX = 5
COLORS = ((200, 30, 30), (30, 50, 200), (30, 190, 50))
ARM_COLOR = (45, 45, 45)
STEP_SIZE = 0.12  # per tick, at an action of 1
AXIS_NAMES = ("x", "y", "z", "gripper")
IDLE_AXIS = 2  # no demonstration moves it
GRIPPER_AXIS = 3
HOME_STATE = (0.0, -0.9, 0.0, -1.0)
REACHER = RobotSpec(
    kind="reacher",
    rate_hz=10.0,
    cameras=(CameraSpec("Top", SIZE_PX, SIZE_PX),),
    state_names=AXIS_NAMES,
    action_space=DeltaActionSpace(AXIS_NAMES, (STEP_SIZE, STEP_SIZE, STEP_SIZE, 0.0)),
    chunk_ticks=2,
    lead_ticks=0,
)
REACH_INSTRUCTION = Instruction.parse("touch the red square")
TABLE = cv2.GaussianBlur(np.random.default_rng(0).normal((130, 115, 95), 40, (SIZE_PX, SIZE_PX, 3)), (0, 0), 2)


@dataclass(frozen=True)
class Scene:
    positions: np.ndarray  # [square, 2]; the first square is the target
    light: np.ndarray  # [3]: the gain of each color channel

    def render_frame(self, arm_position=HOME_STATE[:2]):
        """Return RGB uint8 [SIZE_PX, SIZE_PX, 3]. The arm is a bar from the top edge to just past `arm_position`."""
        image = TABLE.copy()
        for position, color in zip(self.positions, COLORS, strict=False):
            left, top = _convert_to_pixels(position) - SQUARE_RADIUS_PX
            image[top : top + 2 * SQUARE_RADIUS_PX, left : left + 2 * SQUARE_RADIUS_PX] = color
        column, row = _convert_to_pixels(arm_position)
        image[: max(0, row + 8), max(0, column - 8) : max(0, column + 8)] = ARM_COLOR
        return (image * self.light).round().clip(0, 255).astype(np.uint8)


def _convert_to_pixels(position):
    return np.round((np.array(position) + 1) * SIZE_PX / 2).astype(int)


def sample_scene(seed, square_count=2):
    """Sample the light, and positions on the pixel grid at which no two squares touch."""
    generator = np.random.default_rng(seed)
    light = generator.uniform(0.8, 1.2) * generator.uniform(0.95, 1.05, 3)
    while True:
        pixels = generator.integers((20, 36), (92, 96), (square_count, 2))
        distances = abs(pixels - pixels[:, None]).max(2) + SIZE_PX * np.eye(square_count)
        if distances.min() > 4 * SQUARE_RADIUS_PX:
            return Scene(2 * pixels / SIZE_PX - 1, light)


def compute_expert_action(scene, state):
    """Return the action that approaches the target, and closes the gripper near it."""
    error = scene.positions[0] - state[:2]
    return np.array([*(error / (3 * STEP_SIZE)).clip(-1, 1), 0.0, 1.0 if np.linalg.norm(error) < 0.1 else -1.0])


def apply_action(state, action):
    """Return the state after one tick."""
    return np.array([*(state[:3] + STEP_SIZE * action[:3]), action[GRIPPER_AXIS]])


def make_observation(scene, state=HOME_STATE, episode="episode", purpose="evaluation", step=0, **fields):
    state = tuple(map(float, state))
    defaults = {
        "robot": "robot",
        "spec": REACHER,
        "instruction": REACH_INSTRUCTION,
        "seed": 0,
        "images": {"Top": scene.render_frame(state[:2])},
        "generation": 0,
        "first_step": step,
        "is_blocking": True,
    }
    return Observation(episode=episode, purpose=purpose, step=step, state=state, pose=state, **(defaults | fields))


def record_episode(store, name, scene, purpose="demonstration", runner=None, tick_count=16, **start_fields):
    """Store a successful episode with a frame at every tick. `runner` drives the arm, or else the expert does."""
    start = StartCommand(start_fields.pop("instruction", REACH_INSTRUCTION), purpose, "series", 100, **start_fields)
    writer = store.create_writer(EpisodeHeader(name, "robot", REACHER, 0, None, 0.0))
    state = np.array(HOME_STATE)
    for step in range(tick_count + 1):
        is_last = step == tick_count
        is_observed = is_last or step % REACHER.chunk_ticks == 0
        if runner and is_observed:
            first_step = None if is_last else step
            observation = make_observation(scene, state, name, purpose, step, first_step=first_step, seed=start.seed)
            chunk = runner.handle_observation(observation)
        motion = None
        if not is_last:
            action = chunk.actions[step % REACHER.chunk_ticks] if runner else compute_expert_action(scene, state)
            motion = MotionRecord("policy", tuple(action.tolist()), tuple(action.tolist()))
        time_s = step / REACHER.rate_hz
        inputs = ControllerInputs(time_s, tuple(state.tolist()), time_s)
        tick = Tick(inputs, "running", step, motion, is_observed, {"Top": time_s})
        writer.add_tick(tick, {"Top": scene.render_frame(state[:2])})
        state = apply_action(state, action)
    writer.finalize_episode(EpisodeSummary(name, start, None, "success", "success", tick_count, time_s, 0))
    if runner:
        runner.end_episode(EndOfEpisode("robot", name))
    return store.load(name)


def record_episodes(store, count, purpose="demonstration", first_seed=0, **options):
    """Store `count` episodes of the expert in different scenes, and return their names."""
    names = [f"{purpose}-{seed:03}" for seed in range(first_seed, first_seed + count)]
    for seed, name in enumerate(names, first_seed):
        record_episode(store, name, sample_scene(seed), purpose, **options)
    return names


def pretrain_reacher(sources, names, encoder="keypoints", values=(), steps=10, model="policy", device="cpu", **fields):
    """Pretrain on the episodes `names`, and return the finished request. `fields` are those of `Pretrain`."""
    reward = fields.pop("reward", None)
    request = Pretrain(model, reward, Demonstrations(names), steps, config=make_config(encoder, values), **fields)
    return pretrain_policy(sources, request, device)


def make_runner(sources, policy_path="models/policy.safetensors"):
    sources.workspace.pin_encoder_spec(sources.feature_cache.encoders.spec)
    runner = PolicyRunner(sources.workspace, "cpu")
    runner.use_policy(UsePolicy(policy_path))
    return runner
