"""Each trap stands for a kind of mistake that rewriters have shipped; its first line says which."""

from pathlib import Path

import onnx.parser
import pytest
from oracle import assert_equal, feeds_for, ops, rewritten

import qopt

TRAPS = Path(__file__).parents[1] / "traps"
NAMES = sorted(path.stem for path in TRAPS.glob("*.onnxtxt"))
CHIPS = [(target.name, None, None) for target in qopt.list_targets()]
CHIPS += [("tidl", "10.0", "AM62A"), ("tidl", "11.2", "AM67A")]


def trap(name):
    return onnx.parser.parse_model((TRAPS / f"{name}.onnxtxt").read_text())


def boundary(proto):
    return [list(part) for part in (proto.graph.input, proto.graph.output)]


def test_all_traps_are_here():
    assert len(NAMES) == 48


@pytest.mark.parametrize(("target", "sdk", "soc"), CHIPS)
@pytest.mark.parametrize("name", NAMES)
def test_trap_comes_out_valid_equal_and_settled(name, target, sdk, soc):
    original = trap(name)
    result = rewritten(original, target, sdk=sdk, soc=soc).model
    assert_equal(original, result, feeds_for(original, seed=1))
    assert boundary(result) == boundary(original)
    assert original == trap(name)
    assert qopt.rewrite(result, verify=False).model == result


@pytest.mark.parametrize("name", NAMES)
def test_verification_raises_no_false_alarm(name):
    report = qopt.rewrite(trap(name), "tidl").report
    assert (report.verification.status, report.dropped) == ("equal", [])


def test_huge_constants_are_not_folded():
    assert rewritten(trap("huge_expand_constantofshape")).model.ByteSize() < 20_000


def test_quantized_weights_stay_quantized():
    result = rewritten(trap("qdq_weights_stay_quantized")).model
    assert sorted(ops(result)) == ["DequantizeLinear", "DequantizeLinear", "Gemm", "QuantizeLinear"]


def test_random_draws_stay_apart():
    assert ops(rewritten(trap("random_ops_not_merged")).model).count("RandomUniform") == 2
