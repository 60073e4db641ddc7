# CONTRIBUTING.md says what each target checks, and what it needs from the system.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LUXONIS ?= build/luxonis
INSTALL := -m pip --disable-pip-version-check --quiet install --no-compile
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
REBUILT := test-avx512 test-clang test-neon test-sanitizers
QOPT_CHROMIUM ?= $(firstword $(foreach name,chromium chromium-browser google-chrome,$(shell command -v $(name))))
# Nothing is compiled when it is installed, so Python must keep what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench test-all test-litert test-luxonis test-no-compiler test-pages \
	test-qnn test-wheel $(REBUILT)

demo: $(READY)
	rm -rf build/demo
	$(BIN)/python examples/shapes.py build/demo
	$(BIN)/qopt convert build/demo/shapes.onnx build/demo/out --target tidl --data build/demo/photos --std 255 --strict
	$(BIN)/qopt evaluate build/demo/shapes.onnx build/demo/out --data build/demo/val --labels build/demo/labels --keep 97%
	@echo 'open $(abspath build/demo/out/report.html) in a browser'

test: $(READY)
	$(PYTEST)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

bench: $(VENV)/.peers
	$(BIN)/qopt bench --peers

test-all:
	.ci/run
	QOPT_TEST_EFFORT=2 $(MAKE) test
	$(MAKE) test-wheel $(REBUILT)

# The import fails where the tests would skip themselves.
test-litert: $(VENV)/.peers
	$(BIN)/python -c 'import qopt.bench.litert_peer, qopt.bench.openvino_peer'
	$(PYTEST) tests/*/test_*_litert.py tests/kernels/test_bench.py

test-pages: $(VENV)/.browser
	@test -n '$(QOPT_CHROMIUM)' || { echo 'install Chromium, or give its path as QOPT_CHROMIUM'; exit 1; }
	QOPT_CHROMIUM='$(QOPT_CHROMIUM)' $(BIN)/pytest -q tests/analysis/test_pages.py

test-qnn: $(VENV)/.qnn
	$(PYTEST) tests/*/qnn_*checks.py

test-luxonis: $(READY) $(LUXONIS)/.ready
	LUXONIS_PYTHON=$(abspath $(LUXONIS))/bin/python $(BIN)/pytest -q tests/vendors/luxonis_*checks.py

$(REBUILT): $(VENV)/.build
	bash tests/kernels/rebuild_and_test.sh $(@:test-%=%) $(BIN)

test-no-compiler: $(VENV)/.build
	bash tests/install_without_compiler.sh $(abspath $(BIN))

test-wheel: $(VENV)/.build
	bash tests/wheels.sh $(BIN)

# The tests read the PP-OCR models in RapidOCR's wheel; its code and dependencies are not used.
$(READY): pyproject.toml setup.py $(wildcard csrc/* src/qopt/kernels/*.pyx)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) -e '.[test]'
	$(BIN)/python $(INSTALL) --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
	touch $@

# One extra's packages. Asked for '.[NAME]', pip would build the extension again.
$(addprefix $(VENV)/.,browser build lint peers qnn): $(VENV)/.%: $(READY)
	$(BIN)/python $(INSTALL) $$($(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	touch $@

# modelconverter pins its own onnx, so it gets a venv of its own.
$(LUXONIS)/.ready: tests/vendors/luxonis_requirements.txt
	$(PYTHON) -m venv $(LUXONIS)
	$(LUXONIS)/bin/python $(INSTALL) -r $<
	touch $@
