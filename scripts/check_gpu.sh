#!/usr/bin/env bash
# Tests, sanitizes and times the GPU code, with nothing downloaded: PYTHON=python3 bash scripts/check_gpu.sh --help
exec "${PYTHON:-python3}" "$(dirname "$0")/check_gpu.py" "$@"
