"""gym-aloha's two-arm cube transfer through the runtime of `etude demo --env`: success and minutes of motion.

It resumes. docs/demo.md has gym-aloha's installation. Progress goes to stderr.
"""

import importlib.util
import sys
from statistics import fmean

from benchmarks.common.demo_runs import add_run_flags, expose_benchmarks_to_services, measure_run
from benchmarks.common.reporting import make_argument_parser, print_measurement
from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.gymnasium_protocol import make_gymnasium_config, make_task_name
from etude_core.config.training_settings import TrainingSettings
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace

ENVIRONMENT_REFERENCE = "benchmarks.environments.aloha:make_environment"
INSTRUCTION = "pick up the cube and hand it to the other arm"
ROWS = ("success_before", "success_after", "motion_minutes", "seconds", "peak_gb", "light", "frozen_camera")


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=60_000, help="of practice, 3000 a minute (default: %(default)s)")
    parser.add_argument("--demonstrations", type=int, default=20)
    add_run_flags(parser, default_results="benchmark-results/aloha")
    arguments = parser.parse_args()
    if importlib.util.find_spec("gym_aloha") is None:
        sys.exit("gym_aloha cannot be imported; docs/demo.md has its installation.")
    expose_benchmarks_to_services()
    workspace = Workspace(arguments.results.resolve())
    settings = TrainingSettings.load(workspace.root, arguments.set)
    base_config = DemoConfig(evaluation_episode_count=arguments.episodes, settings=settings)
    runs = []
    for seed in range(arguments.seeds):
        options = DemoOptions(
            task=make_task_name(ENVIRONMENT_REFERENCE),
            instruction=Instruction.parse(INSTRUCTION),
            steps=arguments.steps,
            seed=seed,
            reward_source=arguments.reward,
            device=arguments.device,
            demonstration_count=arguments.demonstrations,
        )
        config = make_gymnasium_config(base_config, options, workspace, ENVIRONMENT_REFERENCE)
        runs.append(
            measure_run(options, config, workspace, () if arguments.no_robustness else ("light", "frozen_camera"))
        )
        for row in ROWS:
            if row in runs[-1]:
                print_measurement(arguments.json, f"seed_{seed}_{row}", runs[-1][row])
    for row in ROWS:
        if all(row in run for run in runs):
            print_measurement(arguments.json, f"mean_{row}", fmean(run[row] for run in runs))


if __name__ == "__main__":
    main()
