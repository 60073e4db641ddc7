"""Sequences of a fixed length become plain tensors."""

import pytest
from oracle import model, ops, rewritten

CONSTANTS = """<int64 first={0}, int64 one={1}, int64 last={-1}, int64 four={4},
    int64[2] sizes={1,5}>"""


def sequence_ops(nodes, inputs=""):
    original = model(f"(float[2,6,3] x{inputs}) => (y) {CONSTANTS} {{ {nodes} }}")
    return [op for op in ops(rewritten(original, "rvc4").model) if "Sequence" in op]


@pytest.mark.parametrize(
    "split",
    [
        "<axis=1>(x)",
        "<axis=-2, keepdims=0>(x)",
        "<axis=1>(x, four)",
        "<axis=1>(x, sizes)",
        "<axis=1, keepdims=0>(x, sizes)",
    ],
)
def test_a_part_of_a_split(split):
    assert not sequence_ops(f"s = SplitToSequence{split} a = SequenceAt(s, last) y = Relu(a)")


@pytest.mark.parametrize("join", ["axis=1", "axis=-1, new_axis=1", "axis=0, new_axis=1"])
def test_a_list_that_is_built_and_edited(join):
    assert not sequence_ops(f"""r = Relu(x) n = Neg(x) e = SequenceEmpty()
        a = SequenceInsert(e, x) b = SequenceInsert(a, r, first) c = SequenceInsert(b, n, last)
        d = SequenceInsert(c, r) f = SequenceErase(d, first) g = SequenceErase(f)
        y = ConcatFromSequence<{join}>(g)""")


def test_a_position_that_follows_from_the_length():
    assert not sequence_ops("""s = SplitToSequence<axis=1>(x) n = SequenceLength(s)
        i = Sub(n, one) y = SequenceAt(s, i)""")


def test_a_list_that_is_emptied_and_filled_again():
    assert not sequence_ops("""s = SequenceConstruct(x) e = SequenceErase(s) r = Relu(x)
        f = SequenceInsert(e, r) y = SequenceAt(f, first)""")


def test_a_position_that_is_fed_stays():
    nodes = "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, i)"
    assert "SequenceAt" in sequence_ops(nodes, ", int64 i")
