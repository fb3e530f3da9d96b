# Sourced by the other scripts: makes .venv, and installs into it only what is not there yet.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
python=$venv/bin/python

# Prints 12 or 13, the newest CUDA that the driver and every GPU support; nothing if there is no GPU.
gpu_cuda() {
    local capabilities driver
    capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || return 0
    [ -n "$capabilities" ] || return 0
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
    awk -v driver="$driver" '$1 + 0 < 7.5 { old = 1 } END { print (old || driver < 580 ? 12 : 13) }' <<<"$capabilities"
}

# Prints the package $1 with its tested version.
pin_of() {
    grep "^$1==" "$root/requirements-test.txt"
}

make_venv() {
    [ -x "$python" ] && [ "$(cat "$venv/ready" 2>/dev/null)" = "$(pin_of pip)" ] && return
    local base=${PYTHON:-python3}
    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "Python 3.10 or later is needed. If it is not called python3, set PYTHON to its name." >&2
        return 1
    fi
    "$base" -m venv "$venv"
    "$python" -m pip install --quiet "$(pin_of pip)"
    pin_of pip >"$venv/ready"
}

# Runs pip install, unless it has already succeeded with these arguments and these requirements.
install_once() {
    make_venv
    local stamp
    stamp=$venv/installed-$(cd "$root" && cat - setup.cfg pyproject.toml requirements-test*.txt <<<"$*" | cksum | cut -d ' ' -f 1)
    [ -f "$stamp" ] && return
    echo "Installing into ${venv#"$root"/}: $*" >&2
    (cd "$root" && PYTHONWARNINGS=ignore "$python" -m pip install --quiet "$@") || return
    touch "$stamp"
}

# Sets "pinned" to the options that hold pip to the tested versions. A file $1 replaces those of the packages that it names.
choose_pins() {
    make_venv
    (cd "$root" && awk -F == 'FILENAME != "requirements-test.txt" { replaced[$1]; print; next } !($1 in replaced)' \
        "$@" requirements-test.txt) >"$venv/pins.txt"
    pinned=(--constraint "$venv/pins.txt" --build-constraint "$venv/pins.txt")
}

install_for_tests() {
    local cuda
    cuda=$(gpu_cuda)
    if [ "$cuda" = 12 ]; then choose_pins requirements-test-cuda12.txt; else choose_pins; fi
    if [ "$(uname -s)" != Linux ]; then # The CUDA proofs need Linux.
        install_once "${pinned[@]}" --editable '.[test]'
        return
    fi
    install_once "${pinned[@]}" --editable ".[test,cuda${cuda:-13}]"
    # CuPy 13 has no wheels for the newest Pythons. Its tests are then skipped, which CI does not accept.
    if install_once --upgrade --no-deps --only-binary :all: --target "$venv/cupy13" \
        "cupy-cuda${cuda:-13}x==13.6.0" "$(pin_of fastrlock)"; then
        export CUPY_RNNT_CUPY13=$venv/cupy13
    fi
}

# A second environment, which sees the first one's PyTorch and keeps the toolkits out of it.
install_toolkits() {
    install_for_tests
    toolkits=$venv/toolkits
    local stamp packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    stamp=$toolkits/installed-$(ls "$venv"/installed-* | cksum | cut -d ' ' -f 1)
    [ -f "$stamp" ] && return
    echo "Installing the toolkits into .venv/toolkits" >&2
    "$python" -m venv --clear --without-pip "$toolkits"
    "$python" -c "$packages" >"$("$toolkits/bin/python" -c "$packages")/first_environment.pth"
    local install=("$toolkits/bin/python" -m pip install --quiet --no-compile "${pinned[@]}")
    "${install[@]}" --group "$root/pyproject.toml:toolkits"
    "${install[@]}" --no-deps --group "$root/pyproject.toml:toolkits-without-requirements"
    touch "$stamp"
}

# Makes the environment .venv/$1, with the pins of requirements-test-$1.txt, and installs the other arguments into it.
# From here on, "python" is that environment's.
install_apart() {
    venv=$root/.venv/$1
    python=$venv/bin/python
    choose_pins "requirements-test-$1.txt"
    install_once "${pinned[@]}" "${@:2}"
}

# Runs pytest with the Python $1. In CI, a skipped test fails.
run_pytest() {
    local options=()
    [ "${CI:-}" != true ] || options=(-p forbid_skips)
    # Idle threads that spin would take the cores from the other workers.
    (cd "$root" && OMP_WAIT_POLICY=PASSIVE PYTHONPATH=$root:$root/scripts${PYTHONPATH:+:$PYTHONPATH} \
        "$1" -m pytest ${options[@]+"${options[@]}"} "${@:2}")
}
