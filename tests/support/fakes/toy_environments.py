"""Small Gymnasium environments for `etude demo --env`: a point must reach a goal."""

import gymnasium
import numpy as np

TIME_LIMIT_STEPS = 30
MOVEMENT_LIMIT = 0.05


class PointEnvironment(gymnasium.Env):
    """Positions are in [0, `scale`]. Actions are movements of up to `MOVEMENT_LIMIT`, or else target positions."""

    def __init__(self, has_position_actions=False, scale=1.0, has_expert=True):
        self.metadata = {"render_fps": 20}
        low, high = (0, scale) if has_position_actions else (-MOVEMENT_LIMIT, MOVEMENT_LIMIT)
        self.action_space = gymnasium.spaces.Box(low, high, (2,))
        self.has_position_actions = has_position_actions
        self.scale = scale
        self.has_expert = has_expert
        self.received_actions = []

    def reset(self, *, seed=None, options=None):
        self.goal = np.random.RandomState(seed).uniform(0.6, 0.9, 2)  # accepts only 32-bit seeds
        self.position = np.full(2, 0.1)
        self.step_count = 0
        return self.make_observation(), self.make_info()

    def step(self, action):
        assert self.step_count < TIME_LIMIT_STEPS
        assert self.action_space.contains(action)
        self.received_actions.append(action)
        self.position = (action / self.scale if self.has_position_actions else self.position + action).clip(0, 1)
        self.step_count += 1
        info = self.make_info()
        return self.make_observation(), 0.0, info["is_success"], self.step_count >= TIME_LIMIT_STEPS, info

    def make_observation(self):
        image = np.full((45, 63, 3), 40, np.uint8)
        for channel, point in enumerate((self.goal, self.position)):
            column, row = (point * (55, 37)).astype(int)
            image[row : row + 8, column : column + 8, channel] = 240
        return {"pixels": {"top": image}, "agent_pos": self.scale * self.position}

    def make_info(self):
        info = {"is_success": np.linalg.norm(self.goal - self.position) < 0.08}
        movement = (self.goal - self.position).clip(-0.04, 0.04)
        if self.has_expert:
            info["expert_action"] = self.scale * (self.position + movement) if self.has_position_actions else movement
        return info


def make_movement_environment():
    return PointEnvironment()


def make_position_environment():
    return PointEnvironment(has_position_actions=True, scale=100.0)


def make_environment_without_expert():
    return PointEnvironment(has_expert=False)


def make_failing_environment():
    raise RuntimeError("no\nlicense")
