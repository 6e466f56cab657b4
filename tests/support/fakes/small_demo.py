"""The `etude` command with small stages. Its first argument is the encoder, as JSON."""

import sys

import msgspec

from etude.cli.commands import demo
from etude.cli.main import main
from etude.demo.config import DemoConfig
from etude_core.schema.encoder_spec import EncoderSpec

demo.DEMO_CONFIG = DemoConfig(
    training_tasks=("reach", "handle-press"),
    demonstrations_per_task=2,
    random_episodes_per_task=1,
    reward_updates=120,
    policy_updates=220,
    max_episode_steps=40,
    evaluation_episode_count=3,
    encoder_spec=msgspec.json.decode(sys.argv[1], type=EncoderSpec),
)
sys.exit(main(sys.argv[2:]))
