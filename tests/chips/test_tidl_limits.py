"""Rewrites reach the forms that TI's importer takes. The forms are read from the saved model."""

from itertools import product

import pytest
from oracle import model

import qopt


def rewritten(text, sdk):
    result = qopt.rewrite(model(text), "tidl", sdk=sdk)
    assert result.report.after.ok, result.report.after.cpu_nodes
    assert result.report.verification.status == "equal"
    assert not result.report.dropped
    return result.model.graph.node


PADDINGS = [([0] * 4, [0, 0]), ([1] * 4, [0, 0]), ([0, 2, 1, 0], [1, 0]), ([0] * 4, [1, 1])]


@pytest.mark.parametrize("sdk", ["11.0", "11.2"])
@pytest.mark.parametrize(("kernel", "padding"), list(product([2, 3, 4], PADDINGS)))
def test_conv_transpose_gets_the_importers_padding(kernel, padding, sdk):
    pads, extra = padding
    nodes = rewritten(
        f"(float[1,2,4,5] x) => (y) <float[2,3,{kernel},{kernel}] w, float[3] b> {{"
        f" y = ConvTranspose<strides=[2,2], pads={pads}, output_padding={extra}>(x, w, b) }}",
        sdk,
    )
    for node in (node for node in nodes if node.op_type == "ConvTranspose"):
        written = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        form = written["kernel_shape"], written["pads"]
        assert form in [([2, 2], [0] * 4), ([3, 3], [1] * 4), ([4, 4], [1] * 4)]


@pytest.mark.parametrize("sdk", ["10.1", "11.1", "11.2"])
@pytest.mark.parametrize("op", ["Add(x, c)", "Mul(c, x)", "Sub(c, x)", "Div(x, c)", "Max(x, c)"])
def test_a_per_channel_constant_on_one_channel_is_refused_and_fixed(op, sdk):
    text = f"(float[1,1,4,5] x) => (y) <float[3,1,1] c={{1,2,3}}> {{ y = {op} }}"
    assert not qopt.check(model(text), "tidl", sdk=sdk).ok
    rewritten(text, sdk)


def test_a_slice_gets_its_axes():
    text = "(float[8,4] x) => (y) <int64[1] a={1}, int64[1] b={3}> { y = Slice(x, a, b) }"
    (node,) = rewritten(text, "11.2")
    assert node.input[3]


def test_a_cast_alone_is_not_offloaded():
    assert not qopt.check(model("(uint8[4] x) => (y) { y = Cast<to=1>(x) }"), "tidl").ok


@pytest.mark.parametrize(
    ("name", "soc"), [("tda4vl", "AM68A"), ("TDA4AH", "AM69A"), ("TDA4VP", "J742S2")]
)
def test_a_soc_has_other_names(name, soc):
    relu = model("(float[4] x) => (y) { y = Relu(x) }")
    assert qopt.check(relu, "tidl", soc=name).target.soc == soc
