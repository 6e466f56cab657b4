"""Half a million steps of lock-step practice: each process's memory growth, and the time to resume."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude.demo.lock_step_runner import EpisodeRequest, LockStepRunner
from etude.services.event_loop import EventLoop, start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.ui.keyboard import Keyboard
from etude.ui.state import UiState
from etude_core.config.training_config import TrainingConfig
from etude_core.config.training_settings import TrainingSettings
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.episode_records import EpisodeSummary, SceneSeed, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    Acknowledgment,
    Demonstrations,
    OpenRun,
    Pretrain,
    ServiceRole,
    TrainReward,
    UseReward,
)

INSTRUCTION = Instruction.parse("reach the dot")
EPISODE_STEPS = 300
SAMPLE_FRACTIONS = (0.1, 0.6, 1.0)  # of the steps, at which memory is sampled; replay is full at the second
MODULES: dict[ServiceRole, str] = SERVER_MODULES | {"robot": "benchmarks.common.soak_robot"}
# The benchmark measures memory, so it uses the cheaper encoder and a quarter of the updates.
DEFAULT_ASSIGNMENTS = ("perception.encoder=layout", "sac.utd_ratio=1")


@contextlib.contextmanager
def _start_services(workspace: Workspace) -> Iterator[tuple[EventLoop, LockStepRunner]]:
    with start_event_loop(
        workspace=workspace, device="cpu", modules=MODULES, ui_state=UiState(), keyboard=Keyboard({}), as_json=False
    ) as event_loop:
        event_loop.initialize_services(EncoderSpec("int8", size=28, layers=1))
        yield event_loop, LockStepRunner(event_loop)


def _measure_memory_mb() -> dict[str, float]:
    children = {child.cmdline()[3]: child for child in psutil.Process().children()}
    processes = {role: children[module] for role, module in MODULES.items()} | {"console": psutil.Process()}
    return {name: process.memory_info().rss / 1e6 for name, process in processes.items()}


def run_soak_test(workspace: Workspace, step_count: int, config: TrainingConfig) -> Measurements:
    """Pretrain, practice for `step_count` steps, and then restart the services and resume the run."""
    episodes = list[EpisodeSummary]()
    memory_samples = []

    def generate_requests() -> Iterator[EpisodeRequest]:
        for fraction in SAMPLE_FRACTIONS:
            while sum(episode.step_count for episode in episodes) < fraction * step_count:
                yield (
                    SceneSeed("", len(episodes)),
                    StartCommand(
                        instruction=INSTRUCTION,
                        purpose="practice",
                        series="soak",
                        max_steps=EPISODE_STEPS,
                        seed=len(episodes),
                    ),
                )
            memory_samples.append(_measure_memory_mb())

    with _start_services(workspace) as (event_loop, runner):
        start = StartCommand(INSTRUCTION, "demonstration", "shown", EPISODE_STEPS)
        demonstrations = Demonstrations(
            [runner.run_episode((SceneSeed("", seed), start)).episode for seed in range(10)]
        )
        event_loop.train_model(TrainReward("reward", demonstrations, 100))
        event_loop.train_model(pretraining := Pretrain("policy", "reward", demonstrations, 500, config=config))
        event_loop.clients.call("reward", UseReward("reward"), Acknowledgment)
        runner.run_online_training(
            OpenRun(run="soak", instruction=INSTRUCTION, pretraining=pretraining, seed=0, episodes=[]),
            generate_requests(),
            episodes,
        )
    yield "steps", sum(episode.step_count for episode in episodes)
    yield "episodes", len(episodes)
    for name in memory_samples[0]:
        yield f"{name}_growth_mb", memory_samples[-1][name] - memory_samples[0][name]
        yield f"{name}_growth_once_full_mb", memory_samples[-1][name] - memory_samples[1][name]

    start_time = time.monotonic()
    with _start_services(workspace) as (_, runner):
        names = [episode.episode for episode in workspace.episodes.list_summaries() if episode.start.series == "soak"]
        runner.run_online_training(
            OpenRun(run="soak", instruction=INSTRUCTION, pretraining=pretraining, seed=0, episodes=names), [], []
        )
        yield "resume_s", time.monotonic() - start_time


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `etude train`")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        config = TrainingSettings.load(Path(directory), [*DEFAULT_ASSIGNMENTS, *options.set]).resolve_config("cpu")
        measurements = list(run_soak_test(Workspace(Path(directory)), options.steps, config))
    for measurement in measurements:
        print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
