import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.e2e
def test_environment_cases_pass_in_a_separate_process():
    """MuJoCo selects its renderer at its first import, and EGL crashes a process that later imports triton."""
    cases_path = Path(__file__).with_name("koch_environment_cases.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider", str(cases_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
