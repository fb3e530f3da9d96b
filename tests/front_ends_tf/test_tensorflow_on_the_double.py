"""The GPU's side of the front end. The checks are in tensorflow_scenarios.py, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from support import python_path


def test_scenarios(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_")}
    environment |= {"PYTHONPATH": python_path(), "CUPY_CACHE_DIR": str(tmp_path)}
    scenarios = Path(__file__).with_name("tensorflow_scenarios.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", scenarios]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
