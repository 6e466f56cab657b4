"""`etude demo` from an empty workspace, once for each seed: success, time and memory.

Finished seeds are stored in the results directory and not run again. Other arguments go to `etude demo`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.common.memory import track_peak_memory
from benchmarks.common.reporting import make_argument_parser, print_measurement

ROWS = ("success_before", "success_after", "success_during", "steps", "seconds", "peak_gb")


def measure_demo(seed: int, demo_arguments: list[str]) -> dict[str, float]:
    """Run the demo in a temporary workspace, and return its result's fields and `peak_gb`."""
    with tempfile.TemporaryDirectory() as workspace:
        command = [sys.executable, "-m", "etude", "demo", "--json", "--workspace", workspace, "--seed", str(seed)]
        process = psutil.Popen([*command, *demo_arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        with track_peak_memory(process) as peak_memory:
            output, _ = process.communicate()
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(output.splitlines()[-1]) | {"peak_gb": peak_memory.resident_gb}


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path("benchmark-results"))
    arguments, demo_arguments = parser.parse_known_args()
    results_path = arguments.results / "demo.json"
    results_path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    for seed in range(arguments.seeds):
        key = " ".join([f"--seed {seed}", *demo_arguments])
        if key not in results:
            results[key] = measure_demo(seed, demo_arguments)
            results_path.write_text(json.dumps(results, indent=1))
        for row in ROWS:
            print_measurement(arguments.json, f"seed_{seed}_{row}", results[key][row])


if __name__ == "__main__":
    main()
