"""Seeded inputs that reach the corners: extreme codes, exact ties and near ties."""

import numpy as np

BYTES = [np.int8, np.uint8]
CODES = [*BYTES, np.int16, np.uint16]

# On either side of each vector and panel width.
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]


def codes(rng, shape, dtype):
    """Uniform, but for a quarter that lie at the ends of the range."""
    info = np.iinfo(dtype)
    uniform = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    ends = rng.choice(np.array([info.min, info.max], dtype), shape)
    return np.where(rng.random(shape) < 0.25, ends, uniform)


def zero_point(rng, dtype):
    return int(codes(rng, (), dtype))


def scales(rng, around, count=None):
    """Powers of two give ties, short decimals near ties, and the rest is arbitrary."""
    free = around * 2 ** rng.uniform(-1, 1, count)
    digit = 10 ** np.floor(np.log10(free))
    kinds = [2 ** np.round(np.log2(free)), np.round(free / digit) * digit, free]
    return np.choose(rng.integers(0, 3, count), kinds).astype(np.float32)


def pick(rng, options):
    return options[rng.integers(len(options))]


def pair(rng, low, high, count=2):
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def run_in_slices(operator, *inputs, threads=1):
    """Call it on channel slices of wider arrays, and check that it keeps to its own."""

    def wider(shape, dtype):
        return np.full((*shape[:-1], shape[-1] + 5), 77, dtype)

    views = [wider(x.shape, x.dtype)[..., 2:-3] for x in inputs]
    for view, x in zip(views, inputs, strict=True):
        view[...] = x
    whole = wider(operator.output_shape(*(x.shape for x in inputs)), operator.output_dtype)
    result = operator(*views, out=whole[..., 3:-2], threads=threads)
    assert (whole[..., :3] == 77).all()
    assert (whole[..., -2:] == 77).all()
    return result
