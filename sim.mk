.PHONY: test-sim-litert

# Without LiteRT, `make test` skips these. The import fails where they would be skipped.
test-sim-litert: $(READY)
	$(call install-extra,peers)
	$(BIN)/python -c 'import flatbuffers, ai_edge_litert.interpreter, ai_edge_litert.schema_py_generated'
	$(BIN)/pytest -q tests/sim/test_sim_equals_litert.py
