#!/usr/bin/env bash
# Build manylinux wheels into dist/, and try each one outside the checkout: the oldest Python with
# the oldest dependencies that qopt allows, and the newest with the newest.
# Usage, from the repository root, on x86-64 Linux with micromamba: wheels.sh VENV_BIN
set -euo pipefail
bin=$(cd "$1" && pwd)
checkout=$PWD
oldest=3.11
newest=3.14
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

conda_forge() { micromamba create --yes --quiet --override-channels -c conda-forge -p "$@"; }

# Linked against glibc 2.17, the extension loads on any system that has onnxruntime.
conda_forge "$work/tools" gcc_impl_linux-64=14 sysroot_linux-64=2.17 patchelf auditwheel
compiler=$work/tools/bin/x86_64-conda-linux-gnu-gcc
"$bin/python" -m build --sdist --no-isolation --outdir dist . >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
sdist=$(ls -t "$checkout"/dist/*.tar.gz | head -1)
"$bin/python" - >"$work/bounds.txt" <<'PYTHON'
import tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["video"]:
    print(requirement.replace(">=", "=="))
PYTHON

try() {
    local version=$1 here=$work/$1
    local pip=("$here/env/bin/python" -m pip --disable-pip-version-check --quiet)
    conda_forge "$here/env" "python=$version" pip
    cd "$here"
    # Python's own linker flags would leave this folder's path in the extension.
    CC=$compiler LDSHARED="$compiler -shared" "${pip[@]}" wheel --no-deps -w built "$sdist"
    PATH=$work/tools/bin:$PATH auditwheel repair --plat manylinux_2_17_x86_64 -w repaired built/*.whl
    "${pip[@]}" install --no-compile --only-binary :all: "${@:2}" "$(echo repaired/*.whl)[video]" pytest
    "${pip[@]}" freeze | paste -sd ' '

    # The extension is optional, so only this keeps a wheel from going out without it.
    local -x QOPT_BACKEND=c PATH=$here/env/bin:$PATH
    qopt bench --threads 1 --only table
    python "$checkout/examples/troubled_model.py" model.onnx
    python "$checkout/examples/random_inputs.py" model.onnx inputs.npy
    qopt rewrite model.onnx rewritten.onnx --target tidl --strict
    qopt check rewritten.onnx --html check.html
    for target in hailo rvc4 tidl; do
        qopt convert model.onnx $target --target $target --data inputs.npy >$target.log || { cat $target.log; exit 1; }
    done
    qopt evaluate model.onnx tidl --data inputs.npy
    cp -r "$checkout"/{tests,docs,pyproject.toml} .
    python -m pytest -q -k 'not numba' tests/data tests/graph tests/tasks/test_{labels,scoring}.py \
        tests/cli/test_recipes.py tests/rewriter/test_traps.py tests/kernels/*_equal_onnxruntime.py
    cp repaired/*.whl "$checkout/dist"
}

try $oldest -c "$work/bounds.txt"
try $newest
