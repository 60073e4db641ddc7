.PHONY: test-pages

QOPT_CHROMIUM ?= $(firstword $(foreach name,chromium chromium-browser google-chrome,$(shell command -v $(name))))

# Playwright drives the system's browser, and downloads none. `make test` skips these tests.
test-pages: $(READY)
	@test -n '$(QOPT_CHROMIUM)' || { echo 'install Chromium, or give its path as QOPT_CHROMIUM'; exit 1; }
	$(call install-extra,browser)
	QOPT_CHROMIUM='$(QOPT_CHROMIUM)' $(BIN)/pytest -q tests/analysis/test_pages.py
