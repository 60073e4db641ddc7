"""What qopt itself changed on the way to the quantized model is not taken for an error."""

import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
from planted import CNN, built, feeds_for, kinds, row

import qopt


def test_a_model_that_takes_two_bytes_is_compared_with_its_original():
    text = "(float[1,1,8,8] depth) => (y) <float[4,1,3,3] w> { y = Conv(depth, w) }"
    model = built(text, w=lambda w: w / 65536)
    frames = np.random.default_rng(0).integers(0, 65536, (8, 1, 8, 8)).astype("<u2")
    halved = qopt.rewrite(model, target="rvc4", two_bytes="depth").model
    qdq = qopt.quantize(halved, frames.view("uint8")).model
    assert qopt.analyze(model, qdq, data=frames.view("uint8")).sqnr_db > 25


def test_a_copied_target_is_analyzed_for_its_own_soc(tmp_path):
    shipped = next(Path(r.file).parent for r in qopt.list_rules("tidl") if r.kind == "accept")
    model, copy = built(CNN), shutil.copytree(shipped, tmp_path / "mychip")
    feeds = feeds_for(model, 2)
    qdq = qopt.quantize(model, feeds, "tidl", soc="TDA4VM", effort="plain", precision="int8").model
    own, copied, other = (
        qopt.analyze(model, qdq, data=feeds, target=target, soc=soc, sensitivity=0).sqnr_db
        for target, soc in (("tidl", "TDA4VM"), (copy, "TDA4VM"), ("tidl", "AM68A"))
    )
    assert own == copied != other


@pytest.mark.parametrize("size", [100, 1e4, 1e30])
@pytest.mark.parametrize("op", ["Softmax", "Sigmoid"])
def test_a_softened_mask_is_meant(op, size):
    text = f"""(float[1,8,8] x) => (y) <float[8,8] w, float[8,8] mask> {{
        scores = MatMul(x, w) masked = Add(scores, mask) y = {op}(masked) }}"""
    model = built(text, mask=lambda mask: np.triu(np.full_like(mask, -size), 1))
    feeds = feeds_for(model)
    report = qopt.analyze(model, qopt.quantize(model, feeds, "rvc4").model, data=feeds)
    assert not kinds(report)
    assert row(report, "masked").clipped < 0.01
    assert row(report, "masked").sqnr_db > 25


def test_a_float16_models_casts_are_no_layers():
    text = "(float16[1,3,8,8] x) => (y) <float16[4,3,3,3] w> { y = Conv(x, w) }"
    model = oracle.model(text, opset=17)
    feeds = feeds_for(model)
    report = qopt.analyze(model, qopt.quantize(model, feeds, "rvc4").model, data=feeds)
    assert [(t.name, t.ops, t.matched) for t in report.tensors] == [
        ("x", ["QuantizeLinear"], True),
        ("y", ["Conv"], True),
    ]
    assert report.sqnr_db > 25


def test_the_hosts_nodes_are_not_said_to_lose_more_on_a_chip():
    text = "(float[1,3,8,8] x) => (y) <float[4,3,3,3] w> { c = Conv(x, w) y = Hardmax(c) }"
    model = built(text)
    feeds = feeds_for(model, 2)
    report = qopt.analyze(model, qopt.quantize(model, feeds, "tidl").model, data=feeds)
    assert row(report, "y").scale is None
    assert not any("may lose more" in note for note in report.notes)
