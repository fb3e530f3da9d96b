#!/usr/bin/env bash
# Sets up .venv/toolkits and runs the tests on other libraries' models: bash scripts/test_toolkits.sh [pytest arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

install_for_tests
cd "$root"

# A second environment, which sees the first one's PyTorch and keeps the toolkits' pins out of it.
toolkits=$venv/toolkits
pinned=(
    'nemo-toolkit[asr]==3.0.0' lightning==2.4.0 transformers==5.27.1 peft==0.22.0 accelerate==1.16.0
    deepspeed==0.20.4 bitsandbytes==0.51.0 speechbrain==1.1.2 jiwer==4.0.0 tensorflow-cpu==2.22.0 keras==3.16.0
    configargparse==1.10.2 editdistance==0.8.1 humanfriendly==10.1 kaldiio==2.18.1 torch_complex==0.4.4 typeguard==4.7.0
)
espnet=espnet==202511 # Its own pins conflict with NeMo's. The last line above is what its ASR models need.
stamp=$toolkits/installed-$({ echo "${pinned[*]} $espnet"; ls "$venv"/installed-*; } | cksum | cut -d ' ' -f 1)
if [ ! -f "$stamp" ]; then
    echo "Installing the toolkits into .venv/toolkits" >&2
    "$python" -m venv --clear --without-pip "$toolkits"
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$python" -c "$packages" >"$("$toolkits/bin/python" -c "$packages")/first_environment.pth"
    "$toolkits/bin/python" -m pip install --quiet --no-compile "${pinned[@]}"
    "$toolkits/bin/python" -m pip install --quiet --no-compile --no-deps "$espnet"
    touch "$stamp"
fi

export OMP_WAIT_POLICY=PASSIVE PYTHONPATH=$root:$root/scripts${PYTHONPATH:+:$PYTHONPATH}
pytest=("$toolkits/bin/python" -m pytest)
[ "${CI:-}" != true ] || pytest+=(-p forbid_skips)
# Importing a toolkit is slow, so each file stays with one worker.
"${pytest[@]}" -n 2 --dist loadfile tests/toolkits "$@"
if [ $# = 0 ]; then
    # The kernels have their own tests, so the emulated front end runs only the behaviour table and its own.
    CUPY_RNNT_TEST_BACKENDS=tensorflow,tensorflow-emulator "${pytest[@]}" -n 2 --dist worksteal tests/losses tests/front_ends_tf \
        -k "tensorflow and (not emulator or front_ends_tf or test_behaviour)"
fi
