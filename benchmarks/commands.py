"""Seconds for each command and page request, on a toy rig's workspace of 400 episodes (the value) and of 40."""

import tempfile
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.common.reporting import make_argument_parser, measure_duration_s, print_measurement
from etude.services.event_loop import DEFAULT_ENCODER
from tests.support.cli_driver import CliDriver, run_etude
from tests.support.toy_workspace import make_toy_workspace


def measure_commands(directory: Path, scale: int) -> Iterator[tuple[str, float]]:
    """Yield each command's duration in seconds on `40 * scale` episodes, a quarter of them demonstrations.

    Commands that move the arm are timed until their first prompt.
    """
    (root := directory / "workspace").mkdir()
    make_toy_workspace(root, 10 * scale, 30 * scale)
    dataset = str(directory / "dataset")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for name in ("episodes", "report", "doctor", "encode", "train", "score"):
        yield name, measure_duration_s(partial(run_etude, root, name))
    yield "train_again", measure_duration_s(partial(run_etude, root, "train"))
    yield "export", measure_duration_s(partial(run_etude, root, "export", dataset))
    yield "import", measure_duration_s(partial(run_etude, directory / "copy", "import", dataset))
    for name in ("record", "eval", "practice"):
        start_time = time.monotonic()
        with CliDriver(root, name) as operator:
            url = operator.wait_for_event("page")["url"]
            yield name, operator.wait_for_event("prompt", "home")["heard"] - start_time
            for request in ("state", "episodes") * (name == "practice"):
                yield f"page_{request}", measure_duration_s(partial(opener.open, url + request))
    yield "rollback", measure_duration_s(partial(run_etude, root, "rollback", "0"))


def main() -> None:
    options = make_argument_parser(__doc__).parse_args()
    DEFAULT_ENCODER.download_weights(Path(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory() as small_directory, tempfile.TemporaryDirectory() as large_directory:
        baselines = dict(measure_commands(Path(small_directory), 1))
        for name, duration_s in measure_commands(Path(large_directory), 10):
            print_measurement(options.json, name, duration_s, baselines[name])


if __name__ == "__main__":
    main()
