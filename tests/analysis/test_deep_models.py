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


def test_only_the_suspects_are_called_measured(deep):
    report = deep.scaled("t2", 40).analyze(sensitivity=1)
    effects = [e for t in report.tensors for e in (t.sensitivity, t.weights_sensitivity) if e]
    assert 16 <= sum(not effect.estimated for effect in effects) <= 24 < len(effects)
    assert not row(report, "t2").sensitivity.estimated
    assert "estimated from gradients" in report.to_html()


def test_an_error_is_followed_while_it_shows_only_in_the_small_part_of_a_tensor():
    moves = " ".join(f"m{i + 1} = Neg(m{i})" for i in range(20))
    model = built(
        "(float[1,64] x) => (float[1,64] y) <float[1,64] large, int64[1] a = {0}, "
        "int64[1] z = {64}, int64[1] c = {1}> { t = Sigmoid(x)  m0 = Concat<axis=1>(t, large) "
        f"{moves} y = Slice(m20, a, z, c) }}"
    )
    model = changed(model, large=lambda values: np.full_like(values, 1e6))
    case = quantized(model, op_types_to_quantize=["Sigmoid"])
    exact = np.array([tensors_of(model, feed, ["t"])["t"] for feed in case.feeds])
    step = constant(case.qdq, "t_scale")
    found = row(case.analyze(sensitivity=8), "t").sensitivity.alone_db
    assert found == pytest.approx(sqnr(exact, np.rint(exact / step) * step), abs=0.5)


@pytest.mark.parametrize(("factor", "kind"), [(40, "range_too_wide"), (0.02, "range_too_narrow")])
def test_one_wrong_scale_among_many_is_found(deep, factor, kind):
    assert first(deep.scaled("t2", factor).analyze()) == (kind, "t2")
