"""Choosing a back end, and the thread pool."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_data import assert_same, codes

from qopt import kernels

needs_c = pytest.mark.skipif(len(kernels.available_backends()) == 1, reason="the C is not built")

PRODUCT = """
import numpy as np
from qopt import kernels
layer = kernels.MatMul(np.ones((500, 500), np.int8), dtype=np.int8)
def right(): return bool((layer(np.ones((50, 500), np.int8), threads=2) == 500).all())
"""


def python(script):
    environment = {name: value for name, value in os.environ.items() if name != "QOPT_BACKEND"}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


@needs_c
def test_the_environment_chooses_and_use_backend_overrides(monkeypatch):
    monkeypatch.setenv("QOPT_BACKEND", "numba")
    assert kernels.MaxPool(2, dtype=np.int8).backend == "numba"
    with kernels.use_backend("portable"):
        assert kernels.MaxPool(2, dtype=np.int8).backend == "portable"
    monkeypatch.setenv("QOPT_BACKEND", "c")
    assert kernels.current_backend() == kernels.available_backends()[0] != "numba"


def test_an_unknown_back_end_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("QOPT_BACKEND", "cuda")
    with pytest.raises(kernels.KernelError, match=r"(?s)QOPT_BACKEND asks for 'cuda'.*numba"):
        kernels.MaxPool(2, dtype=np.int8)


def test_without_the_extension_numba_serves_with_one_notice():
    hide = "import sys; sys.modules['qopt.kernels._native'] = None"
    run = python(f"{hide}{PRODUCT}kernels.MaxPool(2, dtype='int8'); print(layer.backend, right())")
    assert run.stdout == "numba True\n"
    assert run.stderr.count("the C kernels are not built") == 1


@needs_c
def test_the_c_kernels_load_neither_numba_nor_onnx():
    run = python(f"{PRODUCT}import sys; print(right(), {{'numba', 'onnx'}} & set(sys.modules))")
    assert (run.stdout, run.stderr) == ("True set()\n", "")


@needs_c
def test_a_forked_child_can_use_threads():
    child = "import os; right(); pid = os.fork() or os._exit(7 * right())"
    run = python(f"{PRODUCT}{child}; print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))")
    assert run.stdout == "7\n"


def test_callers_share_an_operator_and_the_pool(backend, rng):
    weights, inputs = codes(rng, (96, 80), np.int8), codes(rng, (4, 90, 96), np.int8)
    layer, expected = kernels.MatMul(weights, dtype=np.int8), inputs.astype(np.int32) @ weights

    def caller(index):
        for turn in range(60):
            assert_same(layer(inputs[index], threads=1 + turn % 5), expected[index])
            if turn % 20 == 0:
                time.sleep(0.002)  # lets the workers fall asleep

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(caller, range(4)))


@needs_c
def test_other_python_threads_run_during_a_call():
    with kernels.use_backend("portable"):
        layer = kernels.MatMul(np.ones((512, 256), np.int8), dtype=np.int8)
    x, out = np.ones((2000, 512), np.int8), np.zeros((2000, 256), np.int32)
    seen_midway = False
    for _ in range(20):
        out[...] = 0
        worker = threading.Thread(target=layer, args=(x,), kwargs={"out": out})
        worker.start()
        while worker.is_alive():
            seen_midway |= bool(out[0, 0]) and not out[-1, -1]
        if seen_midway:
            break
    assert seen_midway
