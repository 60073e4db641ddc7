#!/usr/bin/env bash
# Build the extension in a special way, beside a copy of the package, and test the kernels on it.
# Usage, from the repository root: rebuild_and_test.sh avx512|sanitizers|clang|neon VENV_BIN
set -euo pipefail
variant=$1
bin=$(cd "$2" && pwd)
work=$PWD/build/kernels/$variant
tests=$PWD/tests/kernels

compiler=(gcc)
flags=(-O2 -fwrapv -ffp-contract=off -fno-strict-aliasing -pthread -fPIC -Icsrc)
python=("$bin/python")
includes=(-I"$("$bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')")
path=$work
workers=(-n auto)
selected=("$tests" --ignore "$tests/test_bench.py")
c_backends=$("$bin/python" -c 'from qopt import kernels; print(*kernels.available_backends()[:-1])')
emulation=(-O1 -DQOPT_QUICK_BUILD -DQOPT_EMULATE_AVX512 -I"$tests" -Wno-psabi)

# Debian's arm64 Python, unpacked into a folder: nothing is installed on this system.
fetch_arm_python() {
    local root=$1 apt=$1.apt
    rm -rf "$root" "$apt"
    mkdir -p "$root" "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$apt"
        -o Dir::State::status="$apt/status" -o Dir::Cache="$apt" -o APT::Sandbox::User="$(id -un)")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install -y --download-only --no-install-recommends \
        python3 libpython3-dev libstdc++6
    for package in "$apt"/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
    "$bin/python" -m pip install -q --disable-pip-version-check --target "$root/site" \
        --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --python-version "$(readlink "$root/usr/bin/python3" | tr -dc 0-9.)" numpy pytest
    touch "$root/ready"
}

case $variant in
avx512)
    flags+=("${emulation[@]}")
    backends=avx512
    ;;
sanitizers)
    flags+=(-O1 -DQOPT_QUICK_BUILD -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    backends=$c_backends
    if [ "$(uname -m)" = x86_64 ] && [[ " $backends " != *" avx512 "* ]]; then
        flags+=("${emulation[@]}")
        backends="avx512 $backends"
    fi
    # The interpreter never frees all that it allocates, so a leak report would be its own.
    python=(env ASAN_OPTIONS=detect_leaks=0
        LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
        "${python[@]}")
    ;;
clang)
    compiler=(clang)
    backends=$c_backends
    ;;
neon)
    root=$PWD/build/kernels/arm64
    [ -e "$root/ready" ] || fetch_arm_python "$root"
    compiler=(aarch64-linux-gnu-gcc)
    includes=(-I"$root/usr/include/$(readlink "$root/usr/bin/python3")" -idirafter "$root/usr/include")
    python=(qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3")
    path=$work:$root/site
    backends=neon
    # These would start another interpreter, or need a runtime that is not fetched for Arm.
    workers=()
    selected+=(--ignore "$tests/test_kernel_backends.py" --ignore-glob '*_onnxruntime.py')
    ;;
*)
    echo "unknown variant: $variant" >&2
    exit 2
    ;;
esac

rm -rf "$work"
mkdir -p "$work"
cp -r src/qopt "$work"
rm -f "$work"/qopt/kernels/*.so
"$bin/python" -m cython src/qopt/kernels/_native.pyx -o "$work/native.c"
printf '%s\n' csrc/*.c | xargs -P "$(nproc)" -I{} sh -c '"$@" -c {} -o "$0/$(basename {} .c).o"' \
    "$work" "${compiler[@]}" "${flags[@]}" -Wall -Wextra -Werror
"${compiler[@]}" "${flags[@]}" "${includes[@]}" -shared "$work/native.c" "$work"/*.o -lm \
    -o "$work/qopt/kernels/_native.so"

export PYTHONPATH=$path QOPT_TEST_BACKENDS=$backends
"${python[@]}" -c 'import sys, qopt.kernels._native as n; sys.exit(not n.__file__.startswith(sys.argv[1]))' "$work"
"${python[@]}" -m pytest -q -p no:cacheprovider --capture=sys "${workers[@]}" "${selected[@]}"
