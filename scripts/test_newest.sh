#!/usr/bin/env bash
# Tests the front ends on the newest PyTorch, and the kernels on the newest NVRTC: bash scripts/test_newest.sh [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

install_apart newest --editable '.[test,cuda13]'
run_pytest "$python" -n auto --maxprocesses 8 --dist worksteal \
    tests/front_ends tests/drop_ins tests/losses/test_kept_logits.py tests/project/test_released.py "$@"

if [ $# = 0 ]; then
    # PyTorch pins an older compiler than a user of CuPy alone gets.
    install_apart cupy --editable '.[cuda13]' pytest
    run_pytest "$python" --noconftest tests/backends/test_nvrtc.py -k "sm_90 or sm_100"
fi
