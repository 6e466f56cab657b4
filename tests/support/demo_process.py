"""Runs the small demo as a subprocess, and checks that it leaves no processes or temporary files."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import psutil

from etude_core.storage.workspace import Workspace

EXIT_TIMEOUT_S = 120
# The single-task protocol takes its update counts from the training config.
SMALL_TRAINING_FLAGS = tuple(
    f"--set={assignment}"
    for assignment in ("iql.updates=20", "reward.updates=10", "perception.updates=10", "perception.online_updates=2")
)


class DemoProcess:
    def __init__(self, encoder_spec, workspace_root, *arguments, environment=(), **streams):
        self.temporary_directory = Path(tempfile.mkdtemp())  # pytest's own paths are too long for sockets
        encoder_json = msgspec.json.encode(encoder_spec).decode()
        command = [sys.executable, "-m", "tests.support.fakes.small_demo", encoder_json, "demo"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(
            [*command, "--workspace", workspace_root, *arguments],
            env=os.environ | {"TMPDIR": str(self.temporary_directory), **dict(environment)},
            text=True,
            start_new_session=True,
            **pipes | streams,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self.temporary_directory, ignore_errors=True)

    def read_until(self, **expected_fields):
        """Return the next JSON line that has `expected_fields`."""
        for line in self.process.stdout:
            if expected_fields.items() <= (fields := json.loads(line)).items():
                return fields
        raise AssertionError(f"No line had {expected_fields}: {self.process.stderr.read()}")

    def list_services(self):
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if str(self.temporary_directory) in " ".join(process.info["cmdline"] or [])
        ]

    def wait_for_exit(self):
        """Return the exit status and the lines of stderr. Assert that no service or temporary file remains."""
        _, stderr = self.process.communicate(timeout=EXIT_TIMEOUT_S)
        assert not self.list_services()
        assert not list(self.temporary_directory.iterdir())
        return self.process.returncode, (stderr or "").splitlines()


def run_demo(encoder_spec, workspace_root, *arguments):
    """Run the small demo to its end, and return the fields of its result."""
    with DemoProcess(encoder_spec, workspace_root, "--json", *arguments) as demo:
        result = demo.read_until(event="result")
        assert demo.wait_for_exit() == (0, [])
    return result


def load_episodes(workspace_root, purpose):
    store = Workspace(workspace_root).episodes
    return [store.load(summary.episode) for summary in store.list_summaries() if summary.start.purpose == purpose]
