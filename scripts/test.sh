#!/usr/bin/env bash
# Sets up .venv and runs the tests: bash scripts/test.sh [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

install_for_tests
# Each worker imports PyTorch, and neighbouring tests share compiled kernels: so few workers, with long runs.
run_pytest "$python" -n auto --maxprocesses 8 --dist worksteal "$@"
