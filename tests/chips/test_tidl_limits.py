"""Rewrites reach the forms that TI's importer takes. The forms are read from the saved model."""

import json
from itertools import product

import numpy as np
import pytest
from oracle import model, ops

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


@pytest.mark.parametrize("soc", ["AM62A", "AM67A"])
def test_a_small_soc_gets_its_stock_sdk_and_a_warning_of_a_later_one(soc):
    relu = model("(float[4] x) => (y) { y = Relu(x) }")
    stock, patched = (qopt.check(relu, "tidl", soc=soc, sdk=sdk) for sdk in (None, "11.2"))
    assert (stock.target.sdk, stock.warnings) == ("11.1", [])
    assert patched.ok
    assert [risk.rule for risk in patched.warnings] == ["patched_firmware"]


@pytest.mark.parametrize(
    ("sdk", "firmware"), [("11.0", None), ("11.00.00.08", None), ("11.0.8", "11_00_08_00")]
)
def test_a_named_firmware_reaches_the_quantizer_the_simulator_and_the_compiler(
    sdk, firmware, tmp_path
):
    softmax = model("(float[1,1000] x) => (y) { y = Softmax(x) }")
    feeds = [{"x": np.eye(1, 1000, n, np.float32) * 9} for n in range(4)]
    result = qopt.quantize(softmax, feeds, target="tidl", sdk=sdk, precision="int16").model
    simulator = qopt.Simulator(result, "tidl")
    assert simulator.inspect(feeds[0])["y"].data.itemsize == (2 if firmware else 1)
    assert simulator.run(feeds[0])["y"].max() == pytest.approx(0.89, abs=0.02)
    qopt.export(result, tmp_path / "out")
    options = json.loads((tmp_path / "out" / "options.json").read_text())["compile"]
    assert options.get("advanced_options:c7x_firmware_version") == firmware


def test_rows_that_top_k_picks_are_gathered_on_the_npu_and_its_index_arithmetic_is_not():
    original = model("""(float[1,8,4] x, float[1,8,1] s) => (rows, group)
        <int64[1] k={3}, int64[3] r={1,1,4}, int64 n={2}> {
        v, i = TopK<axis=1>(s, k) t = Tile(i, r) rows = GatherElements<axis=1>(x, t) group = Div(i, n) }""")
    result = qopt.rewrite(original, "tidl")
    assert result.report.verification.status == "equal"
    assert sorted(ops(result.model)) == ["Div", "Gather", "Reshape", "TopK"]
    assert result.report.after.npu_nodes == 3
    assert ops(qopt.rewrite(original, "tidl", cut_tail=True).tail) == ["Div"]
