"""The console's response times: to keys, with a large workspace, and with the web UI open."""

import shutil
import tempfile
import time
import urllib.request
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.common.reporting import Measurements, make_argument_parser, measure_duration_s, print_measurement
from etude_core.storage.workspace import Workspace
from tests.support.cli_driver import CliDriver, EmulatorProcess, run_etude, start_chromium, start_emulator
from tests.support.scripted_operator import teach_koch_home

LARGE_EPISODE_COUNT = 5000


def _teach_and_go_home(operator: CliDriver, rig: EmulatorProcess) -> None:
    teach_koch_home(operator, rig)
    operator.confirm_prompt("home")


def measure_key_latency(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Time from a byte on the terminal to the tick that acts on it, on this machine's monotonic clock."""
    press_times = []
    restart_delays_s = []
    with CliDriver(workspace.root, "record", "--instruction", "wait") as operator:
        _teach_and_go_home(operator, rig)
        operator.wait_for_event("prompt", "start")
        for index in range(30):
            operator.press_key("\n")
            time.sleep(0.75 + index / 900)
            press_times.append(operator.press_key("s"))
            restart_delays_s.append(operator.wait_for_event("prompt", "start")["heard"] - press_times[-1])
    episodes = [workspace.episodes.load(summary.episode) for summary in workspace.episodes.list_summaries()]
    key_delays_s = np.array([episode.ticks[-1].inputs.time for episode in episodes]) - press_times
    yield "key_to_tick_median_ms", 1000 * float(np.median(key_delays_s))
    yield "key_to_tick_worst_ms", 1000 * key_delays_s.max()
    yield "label_to_next_start_worst_s", max(restart_delays_s)

    sample = episodes[0].directory
    for index in range(LARGE_EPISODE_COUNT - len(episodes)):
        (copy := sample.with_name(f"{sample.name}-{index}")).mkdir()
        shutil.copy(sample / "summary.json", copy)
    yield f"episodes_command_{LARGE_EPISODE_COUNT}_s", measure_duration_s(lambda: run_etude(workspace.root, "episodes"))
    with CliDriver(workspace.root, "episodes", "--browse") as operator:
        url = operator.wait_for_event("page")["url"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield f"page_list_{LARGE_EPISODE_COUNT}_s", measure_duration_s(lambda: opener.open(f"{url}episodes").read())


def measure_web_ui_load(workspace: Workspace, rig: EmulatorProcess, options: Namespace) -> Measurements:
    """Measure tick lateness with the web UI alternately open in Chromium on the same cores and closed (baseline)."""
    with CliDriver(workspace.root, "record", "--instruction", "wait") as operator, start_chromium() as browser:
        url = operator.wait_for_event("page")["url"]
        _teach_and_go_home(operator, rig)
        for address in (url, "about:blank") * 2:
            browser.get(address)
            operator.confirm_prompt("start")
            time.sleep(12)
            operator.press_key("s")
        operator.wait_for_event("prompt", "start")
    lateness_s = [
        [tick.lateness_s for tick in workspace.episodes.load(summary.episode).ticks]
        for summary in workspace.episodes.list_summaries()
    ]
    with_page = np.concatenate(lateness_s[::2])
    without_page = np.concatenate(lateness_s[1::2])
    for name, quantile in (("median", 0.5), ("p99", 0.99)):
        yield (
            f"late_{name}_ms",
            1000 * float(np.quantile(with_page, quantile)),
            1000 * float(np.quantile(without_page, quantile)),
        )


def main() -> None:
    parts = {"keys": measure_key_latency, "page": measure_web_ui_load}
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory, start_emulator(Path(directory)) as rig:
            for measurement in parts[name](Workspace(Path(directory)), rig, options):
                print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
