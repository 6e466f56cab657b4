"""Runs the reward server as a service process."""

from etude_core.transport.service import run_service
from etude_reward.server import RewardServer

run_service(lambda launch: RewardServer(launch).run())
