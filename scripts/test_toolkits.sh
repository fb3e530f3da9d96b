#!/usr/bin/env bash
# Sets up .venv/toolkits and runs the tests on other libraries' models: bash scripts/test_toolkits.sh [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

install_toolkits
# Importing a toolkit is slow, so each file stays with one worker.
run_pytest "$toolkits/bin/python" -n 2 --dist loadfile tests/toolkits "$@"
if [ $# = 0 ]; then
    # The kernels have their own tests, so the emulated front end runs only the behaviour table and its own.
    CUPY_RNNT_TEST_BACKENDS=tensorflow,tensorflow-emulator run_pytest "$toolkits/bin/python" -n 2 --dist worksteal \
        tests/losses tests/front_ends_tf -k "tensorflow and (not emulator or front_ends_tf or test_behaviour)"
    TF_USE_LEGACY_KERAS=1 CUPY_RNNT_TEST_BACKENDS=tensorflow run_pytest "$toolkits/bin/python" -n 2 \
        tests/front_ends_tf/test_tensorflow_keras.py -k "not keras_3"
fi
