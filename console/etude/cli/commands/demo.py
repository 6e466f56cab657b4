"""`etude demo`: validates the flags, selects the protocol and prints the result."""

import sys
from argparse import Namespace
from dataclasses import replace

from etude.cli.instruction_parser import parse_instruction
from etude.cli.main import RESUME_HINT
from etude.cli.output import print_event
from etude.demo.config import DemoConfig, DemoOptions, select_protocol
from etude.demo.gymnasium_protocol import make_gymnasium_config, make_task_name, resolve_environment_reference
from etude.demo.pipeline import run_demo
from etude_core.config.training_settings import TrainingSettings
from etude_core.errors import EtudeError, QuitRequested
from etude_core.metaworld_tasks import DEFAULT_TASK, TASK_INSTRUCTIONS, resolve_task_name
from etude_core.storage.workspace import Workspace

DEMO_CONFIG = DemoConfig()


def _validate_environment_flags(arguments: Namespace) -> None:
    if arguments.env is None:
        if arguments.position_actions:
            raise EtudeError("--position-actions needs --env.")
    elif arguments.task is not None:
        raise EtudeError("--task selects a Meta-World task, so it cannot be combined with --env.")
    elif arguments.instruction is None:
        raise EtudeError("--env needs --instruction.")
    elif not arguments.demonstrations:
        raise EtudeError("--env needs --demonstrations of at least 1, because there is no other pretraining data.")


def run(arguments: Namespace) -> None:
    _validate_environment_flags(arguments)
    reference = None if arguments.env is None else resolve_environment_reference(arguments.env)
    if reference:
        task = make_task_name(reference)
    else:
        task = resolve_task_name(DEFAULT_TASK if arguments.task is None else arguments.task)
    instruction_text = TASK_INSTRUCTIONS[task] if arguments.instruction is None else arguments.instruction
    options = DemoOptions(
        task=task,
        instruction=parse_instruction(instruction_text),
        steps=arguments.steps,
        seed=arguments.seed,
        reward_source=arguments.reward,
        device=arguments.device,
        demonstration_count=arguments.demonstrations,
    )
    workspace = Workspace(arguments.workspace)
    if workspace.rig_config_path.exists():
        raise EtudeError(f"{arguments.workspace} is a rig's workspace; give the demo a --workspace of its own.")
    config = replace(DEMO_CONFIG, settings=TrainingSettings.load(workspace.root, arguments.set))
    if reference:
        config = make_gymnasium_config(config, options, workspace, reference, arguments.position_actions)
    else:
        config = select_protocol(config, options, workspace)
    try:
        summary_text, result_fields = run_demo(options, config, workspace, arguments.json)
    except QuitRequested:
        print(RESUME_HINT, file=sys.stderr)
    else:
        text = f"{summary_text}\nNext: etude init sim --workspace my-task"
        print_event(arguments.json, text, event="result", **result_fields)
