"""Copies between layouts, against NumPy's own."""

import numpy as np
import pytest
from kernel_data import assert_same, pick

from qopt.kernels import KernelError
from qopt.kernels._copy import Copy

TYPES = [np.uint8, np.int16, np.float32, np.int64]


def laid_out(rng, shape, dtype):
    """A view in a random order, with gaps, offsets and reversed axes; and its whole buffer."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    spare = rng.choice([0, 0, 3], len(shape))
    whole = rng.integers(0, 100, (np.abs(steps) * shape + spare)[order]).astype(dtype)
    cut = whole.transpose(np.argsort(order))[tuple(slice(n, None) for n in spare)]
    return cut[tuple(slice(None, None, step) for step in steps)], whole


def check(copy, x, out, whole, expected, threads=1):
    before = whole.copy()
    copy(x, out=out, threads=threads)
    assert_same(out, expected)
    after = whole.copy()
    whole[...] = before
    out[...] = expected
    assert_same(after, whole)  # nothing beside the view was written


@pytest.mark.parametrize("dtype", TYPES)
def test_any_layout_to_any_other(backend, rng, dtype):
    for _ in range(40):
        shape = rng.permutation([*rng.integers(1, 5, rng.integers(3)), *rng.integers(30, 50, 2)])
        (x, _), (out, whole) = laid_out(rng, shape, dtype), laid_out(rng, shape, dtype)
        check(Copy(), x, out, whole, x.copy(), threads=int(rng.integers(1, 4)))


def test_rows_of_each_length(backend, rng):
    x = rng.integers(0, 256, (1100, 140), np.uint8)
    for length in range(1, 132):
        whole = np.zeros((1100, 135), np.uint8)
        check(Copy(), x[:, 3 : 3 + length], whole[:, 1 : 1 + length], whole, x[:, 3 : 3 + length])


@pytest.mark.parametrize("planes", [2, 3, 4, 5])
@pytest.mark.parametrize("length", [15, 16, 17, 58, 64])
def test_planes_that_take_turns(backend, rng, planes, length):
    x = rng.integers(0, 256, (40, planes, length), np.uint8).swapaxes(1, 2)
    whole = np.zeros((41, length, planes), np.uint8)
    check(Copy(), x, whole[:40], whole, x.copy(), threads=2)


def test_indices_along_each_axis_and_a_broadcast_input(backend, rng):
    for axis in (0, 1, 2) * 6:
        dtype, shape = pick(rng, TYPES), rng.permutation([3, 33, 40])
        x, indices = laid_out(rng, shape, dtype)[0], rng.integers(0, shape[axis], 35)
        x = pick(rng, [x, np.broadcast_to(x[:, :1], x.shape)])
        expected = x.take(indices, axis)
        check(Copy(indices, axis), x, *laid_out(rng, expected.shape, dtype), expected, threads=2)


def test_what_would_leave_an_array_is_refused(backend):
    x = np.zeros((50, 50), np.uint8)
    with pytest.raises(KernelError, match="index"):
        Copy(np.arange(1, 51))(x, out=x.copy())
    with pytest.raises(KernelError, match="shape"):
        Copy()(x, out=x[1:].copy())
