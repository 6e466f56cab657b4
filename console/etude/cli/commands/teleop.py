"""`etude teleop`: move the arms without recording, and teach the home pose."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.session.operator_session import SessionOptions
from etude.session.teleoperation import run_teleoperation
from etude_core.storage.workspace import Workspace


def run(arguments: Namespace) -> None:
    """Teleoperate until the quit key, and print the arm's final state."""
    options = SessionOptions(web_port=arguments.port, as_json=arguments.json)
    arm_status = run_teleoperation(Workspace(arguments.workspace), options)
    print_result(arguments, arm_status, 'record --instruction "…"', arm=arm_status)
