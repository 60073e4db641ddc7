# Checks of the kernels that need more than `make test` does. .ci/kernels installs what they need.
REBUILD_AND_TEST := bash tests/kernels/rebuild_and_test.sh

.PHONY: test-litert test-avx512 test-neon test-sanitizers test-clang test-no-compiler bench kernel-tools

kernel-tools: $(READY)
	$(PIP) install Cython
	$(call install-extra,peers)

# Without the peers, `make test` skips these.
test-litert: kernel-tools
	$(BIN)/python -c 'import qopt.bench.litert_peer, qopt.bench.openvino_peer'
	$(BIN)/pytest -q tests/kernels/test_kernels_equal_litert.py tests/kernels/test_bench.py

# Needs SIMDe's headers and an x86-64 CPU with AVX2.
test-avx512: kernel-tools
	$(REBUILD_AND_TEST) avx512 $(BIN)

# Needs Debian's apt, qemu-user and aarch64-linux-gnu-gcc.
test-neon: kernel-tools
	$(REBUILD_AND_TEST) neon $(BIN)

# Needs GCC, and on x86-64 SIMDe's headers.
test-sanitizers: kernel-tools
	$(REBUILD_AND_TEST) sanitizers $(BIN)

test-clang: kernel-tools
	$(REBUILD_AND_TEST) clang $(BIN)

test-no-compiler: $(READY)
	bash tests/kernels/install_without_compiler.sh $(abspath $(BIN))

bench: kernel-tools
	$(BIN)/qopt bench --peers
