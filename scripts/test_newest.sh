#!/usr/bin/env bash
# Sets up .venv/newest and runs the front ends' tests on the newest PyTorch: bash scripts/test_newest.sh [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

install_newest
run_pytest "$python" -n auto --maxprocesses 8 --dist worksteal \
    tests/front_ends tests/drop_ins tests/project/test_released.py "$@"
