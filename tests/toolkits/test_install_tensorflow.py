import subprocess
import sys

PROGRAM = """
import math, sys
from cupy_rnnt.compat import install
assert "tensorflow" not in sys.modules
install("warprnnt_tensorflow")

import tensorflow as tf
from warprnnt_tensorflow import rnnt_loss
assert math.isclose(rnnt_loss(tf.zeros([1, 1, 2, 2]), [[1]], [1], [1])[0], math.log(4), rel_tol=1e-6)
"""


def test_the_tensorflow_drop_in_is_imported_when_it_is_asked_for():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
