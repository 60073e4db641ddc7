#!/usr/bin/env bash
# Install the wheel into a clean venv, and use the command from outside the checkout.
set -euo pipefail
python=$1
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m build --outdir "$work/dist" . >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
"$python" -m venv "$work/venv"
cd "$work"
venv/bin/pip install --disable-pip-version-check --quiet dist/*.whl
venv/bin/python "$checkout/examples/troubled_model.py" model.onnx
venv/bin/qopt rewrite model.onnx out.onnx --target tidl --strict
venv/bin/qopt check out.onnx --html check.html
venv/bin/qopt export out.onnx folder
venv/bin/python "$checkout/examples/random_inputs.py" model.onnx inputs.npy
venv/bin/qopt convert model.onnx converted --target rvc4 --data inputs.npy
diff <(cd "$checkout/src" && find qopt -name '*.py' | sort) \
    <(cd venv/lib/python*/site-packages && find qopt -name '*.py' | sort)
venv/bin/qopt rules test
QOPT_BACKEND=c venv/bin/qopt bench --threads 1 --only table
test -f venv/lib/python*/site-packages/qopt/py.typed
