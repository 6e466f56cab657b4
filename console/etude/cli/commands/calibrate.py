"""`etude calibrate`: runs one calibration step, or validates calibration files."""

from argparse import Namespace
from pathlib import Path

from etude.cli.output import print_event, print_result
from etude.ui.calibration_prompter import TerminalPrompter
from etude_calibration.steps.context import StepContext
from etude_calibration.steps.dispatch import run_calibration_step
from etude_calibration.steps.koch import validate_calibration_files
from etude_core.config.rig_config import load_rig_config
from etude_core.storage.workspace import Workspace


def run(arguments: Namespace) -> None:
    """Run `arguments.step` and print its result."""
    workspace = Workspace(arguments.workspace)
    if arguments.step == "check":
        for path in validate_calibration_files(workspace, [Path(name) for name in arguments.names]):
            print_event(arguments.json, f"{path} is valid.", event="result", file=str(path), sound=True)
        return
    board_x_mm, board_y_mm = arguments.board_at
    context = StepContext(
        workspace=workspace,
        config=load_rig_config(workspace.rig_config_path),
        prompter=TerminalPrompter(arguments.json),
        device_names=arguments.names,
        joint_name=arguments.joint,
        board_center_m=(board_x_mm / 1000, board_y_mm / 1000),
    )
    result = run_calibration_step(arguments.step, context)
    print_result(arguments, result.message, result.next_command, message=result.message)
