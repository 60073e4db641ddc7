#!/usr/bin/env bash
# Install the last commit by its git URL, with the oldest dependencies that it allows, and test that.
set -euo pipefail
work=$PWD/build/oldest
pip=("$work/bin/pip" --disable-pip-version-check --quiet)

"$1" -m venv --clear "$work"
"$work/bin/python" - >"$work/bounds.txt" <<'PYTHON'
import tomllib

for requirement in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    print(requirement.replace(">=", "=="))
PYTHON
"${pip[@]}" install -r "$work/bounds.txt" "git+file://$PWD" pytest pytest-xdist
"${pip[@]}" install --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
QOPT_BACKEND=c "$work/bin/qopt" bench --threads 1 --only table
"$work/bin/pytest" -q -n auto --dist worksteal
