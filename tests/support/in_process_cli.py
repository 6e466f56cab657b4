"""Runs a command in the test's own process, which is quicker than launching it."""

import contextlib
import importlib
import io
import json

from etude.cli.parser import build_parser


def etude(workspace, *arguments):
    """Run `etude ARGUMENTS` and return its result event, or raise the command's error."""
    parsed_arguments = build_parser().parse_args([*map(str, arguments), "--workspace", str(workspace), "--json"])
    with contextlib.redirect_stdout(output := io.StringIO()):
        importlib.import_module(f"etude.cli.commands.{parsed_arguments.command}").run(parsed_arguments)
    return json.loads(output.getvalue().splitlines()[-1])
