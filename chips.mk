.PHONY: test-qnn

# Qualcomm's compiler is 243 MB, proprietary and for x86-64 Linux, so `make test` leaves it out.
test-qnn: $(READY)
	$(call install-extra,qnn)
	$(BIN)/pytest -q -n auto tests/chips/qnn_checks.py tests/vendors/qnn_export_checks.py \
	    tests/vendors/qnn_confirm_checks.py

.PHONY: test-luxonis

# modelconverter is 1.3 GB and pins its own onnx, so it gets a venv of its own.
LUXONIS ?= build/luxonis
test-luxonis: $(READY) $(LUXONIS)/.ready
	LUXONIS_PYTHON=$(abspath $(LUXONIS))/bin/python $(BIN)/pytest -q \
	    tests/vendors/luxonis_checks.py tests/vendors/luxonis_head_checks.py

$(LUXONIS)/.ready: chips.mk
	$(PYTHON) -m venv $(LUXONIS)
	$(LUXONIS)/bin/python -m pip --disable-pip-version-check --quiet install --no-compile \
	    modelconv==0.6.2 luxonis-ml==0.10.2 depthai==3.12.0 depthai-nodes==0.7.0
	touch $@
