"""The default measures and chooses on graphs that are not one image in and one score out."""

import numpy as np
import pytest
from oracle import model
from quantized_models import data, quantized, sqnr

from qopt.graph.load import load
from qopt.graph.source import open_model
from qopt.tasks import recognize
from qopt.tasks.importance import importance

IMAGE = "float[1,3,8,8] x"
# The inputs, the other outputs, and what follows the features `d`.
GRAPHS = {
    "free sizes": ("float[N,3,H,W] x", "y", "y = Concat<axis=-3>(d, d)"),
    "batch": ("float[8,3,8,8] x", "y", "y = GlobalAveragePool(d)"),
    "indices": (f"{IMAGE}, int64[1] i", "y", "e = Gather(table, i)  y = Mul(d, e)"),
    "ArgMax": (IMAGE, "y", "y = ArgMax<axis=1>(d)"),
    "TopK": (IMAGE, "y, at", "y, at = TopK(d, two)"),
    "constant output": (IMAGE, "y", "y = Shape(d)"),
    "sequence": (IMAGE, "y", "q = SplitToSequence(d)  y = ConcatFromSequence<axis=1>(q)"),
    "If": (
        f"{IMAGE}, bool k",
        "y",
        """y = If(k) <then_branch = a () => (float[1,4,8,8] p) { p = Relu(d) },
            else_branch = b () => (float[1,4,8,8] q) { q = Conv(r, v) }>""",
    ),
}


def graph(inputs, outputs, ending):
    return model(f"""({inputs}) => ({outputs})
        <float[8,3,3,3] w, float[4,8,1,1] v, float[2,4,1,1] table, int64[1] two = {{2}}> {{
        c = Conv<pads=[1,1,1,1]>(x, w)  s = Sigmoid(c)  r = Mul(c, s)  d = Conv(r, v)
        {ending} }}""")


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_features_stay_accurate(kind):
    inputs, outputs, ending = GRAPHS[kind]
    proto = graph(inputs, f"d, {outputs}", ending)
    result = quantized(proto, effort="best")
    assert result.report.ok
    assert sqnr(proto, result.model, data(proto, 4, start=100)) > 25


def test_no_score_is_claimed_where_nothing_was_compared():
    proto = graph(IMAGE, "seq(float[1,1,8,8]) y", "y = SplitToSequence<axis=1>(d)")
    report = quantized(proto).report
    assert report.score is None
    assert report.checked_against.startswith("nothing")


def test_a_batch_larger_than_the_classes_is_not_taken_for_them():
    proto = model("(float[8,5] x) => (y) <float[5,3] w> { m = MatMul(x, w)  y = LogSoftmax(m) }")
    loaded = load(open_model(proto))
    scores = np.log(np.full((8, 3), 1 / 3, np.float32))
    weights = importance(recognize(loaded), loaded, {"y": scores})["y"]
    np.testing.assert_allclose(weights, np.sqrt(1 / 3 * 2 / 3), rtol=1e-5)
