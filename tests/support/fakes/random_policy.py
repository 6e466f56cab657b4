"""A policy server whose actions are uniformly random over 1.5 times the range of the action space."""

import numpy as np

from etude_core.schema.robot_spec import PositionActionSpace
from etude_core.transport.messages import ActionChunk, EndOfEpisode, Hello, Observation, Ready
from etude_core.transport.service import Handlers, LaunchConfig, run_service, serve_requests
from etude_core.transport.sockets import Server

# The probability of sampling a new target at each tick, in alternating phases.
# At the lower one, the arm reaches its maximum speed and its position limits.
RESAMPLE_PROBABILITIES = (0.1, 1.0)
PHASE_DURATION_S = 10.0


def main(launch: LaunchConfig) -> None:
    rng = np.random.default_rng(0)
    target = np.zeros(0)

    def handle_observation(observation: Observation) -> ActionChunk | None:
        nonlocal target
        space = observation.spec.action_space
        actions = []
        assert isinstance(space, PositionActionSpace)
        probability = RESAMPLE_PROBABILITIES[int(observation.step / observation.spec.rate_hz / PHASE_DURATION_S) % 2]
        for _ in range(observation.spec.chunk_ticks):
            if not len(target) or rng.random() < probability:
                target = space.low + rng.uniform(-0.25, 1.25, len(space.low)) * np.subtract(space.high, space.low)
            actions.append(target)
        return (
            None
            if observation.first_step is None
            else ActionChunk(observation.generation, observation.first_step, np.array(actions), 0)
        )

    handlers: Handlers = {Hello: lambda _: Ready("cpu"), Observation: handle_observation, EndOfEpisode: lambda _: None}
    serve_requests(Server(launch.get_ipc_address("policy")), handlers)


if __name__ == "__main__":
    run_service(main)
