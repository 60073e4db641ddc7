"""With any value for any argument, an operator raises a KernelError or gives a result.

These run under the sanitizers too, so whatever passes the checks must also be safe in C.
"""

import copy
import math
import os
import random

import numpy as np
import pytest

from qopt import kernels
from qopt.kernels import KernelError, Multiplier, Piece, Quantization, Requantize, Term

EFFORT = int(os.environ.get("QOPT_TEST_EFFORT", "1"))
X = np.arange(2 * 5 * 5 * 4, dtype=np.uint8).reshape(2, 5, 5, 4)
Q = Quantization(np.uint8, 0.1, 3)
TABLE = kernels.Table(np.arange(256).astype(np.uint8), np.uint8)
STORE = Requantize(Multiplier.shift_only(3), np.uint8)
ODD_VALUES = [
    *(None, True, 0, 1, 2, 3, -1, 127, 255, 300, 2**31, 2**63, -(2**63), 2**70, 0.5, 1e-45, 1e300),
    *(math.nan, math.inf, 1j, "", "int8", "half_up", b"ab", (), (1,), (2, 3), (1, 0, 2, 1), [[1], [2, 3]]),
    *({}, {1: 2}, object(), abs, np.int8, np.int16, np.uint16, np.float32, np.uint64(2**64 - 1), Q, STORE),
    *(TABLE, Term(np.int8), Multiplier.double([0.5] * 4), Quantization(np.int16, [1, 2, 3, 4])),
    *(X, X[0], X[:0], X[..., :0], X[:, :1, :1].copy(), X[..., 1:3], X[:, ::2], X.T, X.view(np.int8)),
    *(X.view(np.int16), X.astype(np.int32), X.astype(float), np.array(7, np.uint8), np.array([None])),
    *(np.ma.masked_array(X), np.broadcast_to(X[0], X.shape), [None, None], [(0, 1)], [Piece(0, 1, 0, 0)]),
]  # fmt: skip
WINDOW = {"stride": 1, "padding": 1}
BYTES = {"dtypes": (np.uint8, np.uint8), "zero_points": (1, 2), "output": STORE}
PRODUCT = {"dtype": np.uint8, "zero_point": 1, "weight_zero_point": 0, "output": STORE}
# How to build each, from positional and named arguments, and what to call it on.
VALID = [
    (kernels.Convolution, [np.ones((4, 3, 3, 4), np.int8), 1], PRODUCT | WINDOW | {"dilation": 1, "groups": 1}, [X]),
    (kernels.Convolution, [np.ones((4, 3, 3, 1), np.int8), 1], PRODUCT | WINDOW | {"dilation": 1, "groups": 4}, [X]),
    (kernels.MatMul, [np.ones((4, 3), np.int8), 1], PRODUCT, [X]),
    (kernels.VariableMatMul, [4], BYTES, [X, X[0, 0, :4]]),
    (Requantize, [Multiplier.shift_only(1), np.uint8, 0], {"bounds": (0, 9), "table": TABLE}, [X.astype(np.int32)]),
    (kernels.Add, [Term(np.uint8), Term(np.uint8), 0], {"output": STORE}, [X, X]),
    (lambda *term: kernels.Add(Term(*term), Term(np.uint8)), [np.uint8, 0, 1, Multiplier.double(0.5)], {}, [X, X]),
    (kernels.Multiply, [], BYTES | {"bias": 0}, [X, X]),
    (kernels.FloatAdd, [Q, Q, Q], {"bounds": (0, 9), "table": TABLE}, [X, X]),
    (kernels.MaxPool, [3], WINDOW | {"dtype": np.uint8, "dilation": 1}, [X]),
    (kernels.AveragePool, [3], WINDOW | {"dtype": np.uint8, "zero_point": 0, "counted_padding": 0, "output": STORE}, [X]),
    (kernels.FloatAveragePool, [3, Q, Q], WINDOW | {"counted_padding": 0}, [X]),
    (kernels.Concat, [[None, TABLE]], {"dtype": np.uint8, "axis": 1}, [X, X]),
    (kernels.Softmax, [Q, Q], {}, [X]),
    (kernels.Quantize, [Q], {}, [X.astype(np.float32)]),
    (lambda *q: kernels.Dequantize(Quantization(*q)), [np.uint8, 0.1, 3], {}, [X]),
    (kernels.Table, [np.arange(256).astype(np.uint8), np.uint8], {}, [X]),
    (kernels.Table.from_function, [abs, Q, Q], {}, [X]),
    (kernels.InterpolatedTable, [np.arange(513).astype(np.int16)], {}, [X.view(np.int16)]),
    (kernels.PiecewiseLinear, [[Piece(0, 1, 0, 0)], np.uint8, np.uint8], {}, [X]),
    (lambda *m: Requantize(Multiplier(*m), np.int8), ["half_up", 3, 2], {}, [X.astype(np.int64)]),
    (lambda *s: Requantize(Multiplier.float32(*s), np.int8), [0.1, 0.2, 0.3], {}, [X.astype(np.int32)]),
    (lambda *r: Requantize(Multiplier.best_8bit(*r), np.int8), [0.1, 40], {}, [X.astype(np.int32)]),
    (lambda *r: Requantize(Multiplier.fit_8bit(*r), np.int8), [0.1, 40], {}, [X.astype(np.int32)]),
    (lambda *r: Requantize(Multiplier.wide(*r), np.int8), [0.1], {}, [X.astype(np.int32)]),
    (lambda *r: Requantize(Multiplier.shift_to_fit(*r, signed=True), np.int8), [900.0, 8], {}, [X.astype(np.int32)]),
    (lambda *r: Requantize(Multiplier.divide_by(*r), np.int8), [3], {}, [X.astype(np.int32)]),
]  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", range(len(VALID)))
def test_odd_arguments(backend, case):
    """Every single change, and then seeded pairs of changes."""
    if backend == "numba":
        pytest.skip("the checks are shared, and numba would compile for every new type")
    build, positional, named, inputs = VALID[case]
    valid = [positional, named, inputs, {"out": None, "threads": 1}]
    valid = [dict(enumerate(group)) if isinstance(group, list) else group for group in valid]
    assert build(*positional, **named)(*inputs).size
    singles = [(g, key, v) for g, group in enumerate(valid) for key in group for v in ODD_VALUES]
    chance, crashes, refused = random.Random(case), {}, 0
    trials = [[one] for one in singles] + [chance.sample(singles, 2) for _ in range(100 * EFFORT)]
    for changes in trials:
        given = [dict(group) for group in valid]
        for group, key, value in changes:
            given[group][key] = copy.copy(value) if key == "out" else value
        try:
            build(*given[0].values(), **given[1])(*given[2].values(), **given[3])
        except KernelError:
            refused += 1
        except Exception as error:  # so that one run names every kind
            crashes.setdefault(repr(error)[:70], repr(changes)[:100])
    assert not crashes, "\n".join(f"{error}: {changes}" for error, changes in crashes.items())
    assert refused > len(trials) / 2
