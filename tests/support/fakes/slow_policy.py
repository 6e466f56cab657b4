"""The policy server, with 100 ms added to every chunk."""

import time

from etude_core.transport.service import run_service
from etude_policy.server import PolicyServer


def run_slow_server(launch):
    server = PolicyServer(launch)
    handle_observation = server.runner.handle_observation

    def handle_slowly(observation):
        if observation.first_step is not None:
            time.sleep(0.1)
        return handle_observation(observation)

    server.runner.handle_observation = handle_slowly
    server.run()


run_service(run_slow_server)
