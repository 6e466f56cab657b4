"""The command-line flag, timer and output format that the benchmarks share."""

import argparse
import json
import time
from collections.abc import Callable, Iterator

Measurements = Iterator[tuple[str, float] | tuple[str, float, float]]  # name, value and optional baseline


def make_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the `--json` flag."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON line for each figure")
    return parser


def measure_duration_s(function: Callable[[], object]) -> float:
    """Call `function` and return its wall-clock time."""
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def print_measurement(as_json: bool, name: str, value: float, baseline: float | None = None) -> None:
    """Print one row, as aligned text or as a JSON line."""
    if as_json:
        print(json.dumps({"name": name, "value": value} | ({} if baseline is None else {"baseline": baseline})))
    else:
        print(f"{name:40} {value:10.6g}" + ("" if baseline is None else f"   baseline {baseline:.4g}"))
