"""`etude report`: writes one HTML file with the learning curves, evaluations and videos."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.reporting.html_report import render_report
from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace


def run(arguments: Namespace) -> None:
    """Write `report.html` in the workspace."""
    workspace = Workspace(arguments.workspace)
    if not (episodes := workspace.episodes.list_summaries()):
        raise EtudeError(f"{workspace.root} has no episodes to report on; run `etude record`, or pass --workspace.")
    path = workspace.root / "report.html"
    page = render_report(workspace.episodes, episodes, deleted_episodes=workspace.trash.scan_episodes().summaries)
    write_atomically(path, page.encode())
    print_result(arguments, f"Wrote {path}.", "practice", report=str(path))
