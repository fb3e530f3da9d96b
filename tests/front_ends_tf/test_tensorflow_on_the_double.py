"""The GPU's side of the front end. Each check needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import ROOT, python_path


def test_the_scenarios_and_the_proof_for_a_real_gpu(tmp_path):
    """One test, so that the two share their compiled kernels."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_")}
    environment |= {"PYTHONPATH": python_path(), "CUPY_CACHE_DIR": str(tmp_path)}
    for arguments in (
        ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", Path(__file__).with_name("tensorflow_scenarios.py")],
        [ROOT / "scripts" / "gpu_proof.py", "tensorflow", tmp_path / "found.json", "--rehearse"],
    ):
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert list(json.loads((tmp_path / "found.json").read_text())["ways"]) == ["eager", "tf.function", "Keras fit"]
