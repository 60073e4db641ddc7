import os

import numpy as np
import pytest

from qopt import kernels

# The emulator and sanitizer runs name their back ends, and so fail if one is missing.
BACKENDS = os.environ.get("QOPT_TEST_BACKENDS", "").split() or kernels.available_backends()


@pytest.fixture(params=BACKENDS)
def backend(request):
    with kernels.use_backend(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(2024)
