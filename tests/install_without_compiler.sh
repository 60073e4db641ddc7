#!/usr/bin/env bash
# The sdist and its wheel must hold every file. Without a C compiler, qopt must still install, and
# its kernels run in numba with a notice.
# Usage, from the repository root: install_without_compiler.sh VENV_BIN
set -euo pipefail
python=$1/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/source"
tar -c --exclude '*.so' --exclude '*.egg-info' --exclude __pycache__ \
    pyproject.toml setup.py MANIFEST.in README.md csrc rules src | tar -x -C "$work/source"
cd "$work"
CC=/no/such/compiler "$python" -m build --no-isolation --outdir dist source >log 2>&1 || { cat log; exit 1; }
tar -xf dist/*.tar.gz
diff -r source/csrc qopt_npu-*/csrc
"$python" -m pip install -q --disable-pip-version-check --no-deps --no-compile --target site dist/*.whl
diff -r --exclude '*.pyx' --exclude _rules source/src/qopt site/qopt
diff -r source/rules site/qopt/_rules

# With -S, an editable install of the checkout cannot lend its extension.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
PYTHONPATH=$work/site:$packages "$python" -S - 2>"$work/notice" <<'PYTHON' || { cat "$work/notice"; exit 1; }
import numpy as np
import qopt
from qopt import kernels

assert {target.name for target in qopt.list_targets()} >= {"hailo", "rvc4", "tidl"}
assert kernels.available_backends() == ("numba",)
layer = kernels.MatMul(np.full((3, 1), -2, np.int8), 1, dtype=np.uint8)
assert layer(np.array([1, 2, 255], np.uint8)).tolist() == [-515]
PYTHON
grep "numba runs them" "$work/notice"
