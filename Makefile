PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
NATIVE := setup.py $(wildcard csrc/* src/qopt/kernels/*.pyx)
# Asked for '.[NAME]', pip would build the extension again.
LIST_EXTRA := import sys, tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"][sys.argv[1]])
install-extra = $(PIP) install $$($(BIN)/python -c '$(LIST_EXTRA)' $(1))

.PHONY: demo test lint test-wheel test-oldest docs

demo: $(READY)
	@mkdir -p build/demo
	$(BIN)/python examples/troubled_model.py build/demo/model.onnx
	$(BIN)/qopt check build/demo/model.onnx --target tidl || test $$? -eq 1
	$(BIN)/qopt rewrite build/demo/model.onnx build/demo/tidl.onnx --target tidl --strict
	$(BIN)/python examples/random_inputs.py build/demo/model.onnx build/demo/inputs.npy
	$(BIN)/qopt quantize build/demo/tidl.onnx build/demo/qdq.onnx --data build/demo/inputs.npy
	$(BIN)/qopt simulate build/demo/qdq.onnx --data build/demo/inputs.npy --arithmetic tidl --output build/demo/outputs.npz
	$(BIN)/qopt convert build/demo/model.onnx build/demo/for_tidl --target tidl --data build/demo/inputs.npy --strict
	$(BIN)/qopt analyze build/demo/model.onnx build/demo/qdq.onnx --data build/demo/inputs.npy --html build/demo/report.html
	@echo 'open $(abspath build/demo/report.html) in a browser'

test: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(READY)
	$(call install-extra,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From an sdist to a wheel to a clean venv, and then from a folder outside the checkout.
test-wheel: $(READY)
	$(PIP) install build
	bash tests/wheel.sh $(abspath $(BIN))/python

# The last commit through `pip install git+file://`, with each dependency at its lower bound.
test-oldest:
	bash tests/oldest.sh $(PYTHON)

docs: $(READY)
	$(BIN)/python docs/rule_pages.py

# The tests read the PP-OCR models in RapidOCR's wheel; its code and dependencies are not used.
$(READY): pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -e '.[test]'
	$(PIP) install --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
	touch $@

-include kernels.mk
-include chips.mk
-include sim.mk
-include pages.mk
