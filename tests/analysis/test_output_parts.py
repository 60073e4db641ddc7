import numpy as np
import onnx
import pytest
from oracle import feeds_for, model, run

from qopt.graph.load import load
from qopt.graph.parts import MOST_PARTS, output_parts
from qopt.graph.source import open_model

CASES = {
    "detector": (
        """(float[1,4,6] x, float[1,3,6] z) => (float[1,7,6] y)
        { a = Exp(x)  b = Sigmoid(z)  y = Concat<axis=-2>(a, b) }""",
        ["a", "b"],
    ),
    "nested, behind moves": (
        """(float[N,2,2,3] x, float[N,1,2,3] z, float[N,3,5] w) => (float[11,N,3] y)
        <int64[3] s = {0,3,6}>
        { a = Exp(x)  b = Sigmoid(z)  c = Tanh(w)  j = Concat<axis=1>(a, b)  r = Reshape(j, s)
          k = Concat<axis=2>(r, c)  t = Transpose<perm=[2,0,1]>(k)  y = Identity(t) }""",
        ["a", "b", "c"],
    ),
    "a free size in the middle": (
        """(float[2] x, float[N] z, float[4] w) => (float[M] y)
        { a = Exp(x)  b = Sigmoid(z)  c = Tanh(w)  y = Concat<axis=0>(a, b, c) }""",
        ["a", "b", "c"],
    ),
    "a free size at the end": (
        """(float[2] x, float[N] z) => (float[M] y)
        { a = Exp(x)  b = Sigmoid(z)  y = Concat<axis=0>(a, b) }""",
        ["a", "b"],
    ),
    "two free sizes": (
        """(float[K] x, float[N] z) => (float[M] y)
        { a = Exp(x)  b = Sigmoid(z)  y = Concat<axis=0>(a, b) }""",
        ["y"],
    ),
    "constant padding": (
        """(float[2] x) => (float[4] y) <float[2] c = {0, 0}>
        { a = Exp(x)  y = Concat<axis=0>(c, a) }""",
        ["a"],
    ),
    "computed from a concat": (
        """(float[2] x, float[2] z) => (float[4] y) { j = Concat<axis=0>(x, z)  y = Exp(j) }""",
        ["y"],
    ),
    "an unrolled loop": (
        "(float[2] x) => (float[M] y) { a = Exp(x)  y = Concat<axis=0>("
        + ", ".join(["a"] * (MOST_PARTS + 1))
        + ") }",
        ["y"],
    ),
}


@pytest.mark.parametrize(("text", "names"), CASES.values(), ids=CASES)
def test_a_part_is_the_tensor_that_was_concatenated(text, names):
    proto = model(text)
    parts = output_parts(load(open_model(proto)))
    assert [(part.output, part.name) for part in parts] == [("y", name) for name in names]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != "y")
    arrays = dict(
        zip((o.name for o in proto.graph.output), run(proto, feeds_for(proto)), strict=True)
    )
    for part in parts:
        np.testing.assert_array_equal(part.take(arrays["y"]), arrays[part.name], strict=True)


def test_parts_keep_their_float_names_behind_pairs():
    proto = model("""(float[2] x, float[3] z) => (float[5] y) <float s = {0.1}, int8 o = {0}>
    { a = Exp(x)  aq = QuantizeLinear(a, s, o)  ad = DequantizeLinear(aq, s, o)
      j = Concat<axis=0>(ad, z)  q = QuantizeLinear(j, s, o)  y = DequantizeLinear(q, s, o) }""")
    parts = output_parts(load(open_model(proto)))
    taken = {part.name: part.take(np.arange(5)).tolist() for part in parts}
    assert taken == {"a": [0, 1], "z": [2, 3, 4]}
