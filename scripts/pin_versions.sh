#!/usr/bin/env bash
# Rewrites the files of tested versions, with the uv on PATH: bash scripts/pin_versions.sh [--upgrade | --upgrade-package NAME]
# With no argument it pins what is new in setup.cfg and pyproject.toml, and keeps the other versions.
set -euo pipefail
cd "$(dirname "$0")/.."
upgrade=("$@")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# Prints pins for every platform. Versions that the file $1 holds are kept where they still fit.
resolve() {
    cp "$1" "$work/pins.txt"
    uv pip compile --quiet --universal --no-header --no-annotate --output-file "$work/pins.txt" \
        --no-emit-package cupy-rnnt ${upgrade[@]+"${upgrade[@]}"} "${@:2}"
    cat "$work/pins.txt"
}

# The main environment stays on a PyTorch that has TorchScript. CuPy 13 needs fastrlock.
printf '%s\n' '.[test,align,examples,cuda13]' 'torch==2.14.1' fastrlock >"$work/main.in"
{
    echo '# The tested version of every package that the test scripts install. To rewrite: bash scripts/pin_versions.sh'
    resolve requirements-test.txt --python-version 3.10 "$work/main.in" --group tools --group toolkits
    resolve requirements-test.txt --python-version 3.10 --no-deps --group toolkits-without-requirements
} >"$work/main.txt"
cp "$work/main.txt" requirements-test.txt

# Writes the pins that another environment needs in place of the main ones.
pin_apart() {
    local file=$1 purpose=$2 oldest_python=$3 requirements=("${@:4}")
    cat requirements-test.txt "$file" >"$work/both.txt"
    printf '%s\n' "${requirements[@]}" >"$work/other.in"
    {
        echo "# $purpose: these replace their lines of requirements-test.txt. To rewrite: bash scripts/pin_versions.sh"
        resolve "$work/both.txt" --python-version "$oldest_python" "$work/other.in" |
            awk 'NR == FNR { main[$1]; next } !($1 in main)' requirements-test.txt -
    } >"$work/other.txt"
    cp "$work/other.txt" "$file"
}
pin_apart requirements-test-newest.txt "The newest PyTorch" 3.11 torch==2.16.0
pin_apart requirements-test-cuda12.txt "The last PyTorch for CUDA 12" 3.10 \
    torch==2.10.0 torchaudio==2.10.0 '.[cuda12]'
pin_apart requirements-test-cupy.txt "CuPy alone, with the newest CUDA" 3.11 \
    nvidia-cublas==13.11.0.59 nvidia-cuda-nvrtc==13.5.79 nvidia-cuda-runtime==13.5.76
