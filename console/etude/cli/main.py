"""The entry point of `etude`, which maps exceptions to messages and exit statuses."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from etude.cli.output import escape_unprintable, print_workspace_warnings
from etude.cli.parser import build_parser
from etude_core.errors import EtudeError, QuitRequested

RESUME_HINT = "Stopped. Run the same command to carry on."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` or else `sys.argv`, and return its exit status."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if stop_signal != signal.SIGHUP or signal.getsignal(stop_signal) != signal.SIG_IGN:
            signal.signal(stop_signal, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an instruction may have characters that the encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = build_parser().parse_args(argv)
        arguments.workspace = arguments.workspace.expanduser().resolve()
        with print_workspace_warnings():
            return importlib.import_module(f"etude.cli.commands.{arguments.command}").run(arguments) or 0
    except (KeyboardInterrupt, QuitRequested) as interruption:
        print(RESUME_HINT, *getattr(interruption, "__notes__", ()), file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (EtudeError, OSError) as error:
        print("etude:", escape_unprintable(str(error)), *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1
