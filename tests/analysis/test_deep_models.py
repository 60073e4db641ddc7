"""In a model with many sources of error, most costs are estimated from gradients."""

import numpy as np
import pytest
from planted import built, changed, constant, first, quantized, row, sqnr, tensors_of

BLOCKS = 14


@pytest.fixture(scope="module")
def deep():
    weights = ", ".join(f"float[16,16,1,1] w{i}" for i in range(BLOCKS))
    body = " ".join(
        f"c{i} = Conv(t{i}, w{i})  r{i} = Relu(c{i})  t{i + 1} = Sub(t{i}, r{i})"
        for i in range(BLOCKS)
    )
    ports = f"(float[1,16,8,8] t0) => (float[1,16,8,8] t{BLOCKS})"
    return quantized(built(f"{ports} <{weights}> {{ {body} }}"))


def test_each_layers_weights_cost_about_what_rounding_only_them_does(deep):
    def outputs(model):
        return [tensors_of(model, feed, [f"t{BLOCKS}"])[f"t{BLOCKS}"] for feed in deep.feeds]

    report, exact, misses = deep.analyze(sensitivity=8), outputs(deep.model), []
    for i in range(BLOCKS):
        scale = constant(deep.qdq, f"w{i}_scale").reshape(-1, 1, 1, 1)
        rounded = constant(deep.qdq, f"w{i}_quantized") * scale
        expected = sqnr(exact, outputs(changed(deep.model, **{f"w{i}": lambda _, w=rounded: w})))
        misses.append(row(report, f"r{i}").weights_sensitivity.alone_db - expected)
    assert np.std(misses) < 2  # the random signs make each estimate scatter
    assert abs(np.mean(misses)) < 1
    shares = [e.share for t in report.tensors for e in (t.sensitivity, t.weights_sensitivity) if e]
    assert len(shares) == 3 * BLOCKS
    assert np.sum(shares) == pytest.approx(1)


@pytest.mark.parametrize(("factor", "kind"), [(40, "range_too_wide"), (0.02, "range_too_narrow")])
def test_one_wrong_scale_among_many_is_found(deep, factor, kind):
    assert first(deep.scaled("t2", factor).analyze()) == (kind, "t2")
