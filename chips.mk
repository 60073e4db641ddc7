.PHONY: test-qnn

# Qualcomm's compiler is 243 MB, proprietary and for x86-64 Linux, so `make test` leaves it out.
test-qnn: $(READY)
	$(call install-extra,qnn)
	$(BIN)/pytest -q -n auto tests/chips/qnn_checks.py
