"""What the tests share: references, tolerances, the front ends, the emulator and the double of CuPy."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_path(*first):
    """The PYTHONPATH with which another process finds the package and this one."""
    return os.pathsep.join(map(str, filter(None, [*first, ROOT, ROOT / "tests", os.environ.get("PYTHONPATH")])))
