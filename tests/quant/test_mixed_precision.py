"""`max_16bit` and `min_sqnr` find the tensors that matter."""

import numpy as np
import pytest
from oracle import model
from quantized_models import activations, data, network, quantized, scaled, sqnr, stages

import qopt

LAYERS = 10


def chain():
    """In two places a large offset is added and taken off again, which each ruins the result."""
    weights = ", ".join(f"float[16,16] w{n}" for n in range(LAYERS))
    nodes = [f"m{n} = MatMul(t{n}, w{n})  t{n + 1} = Tanh(m{n})" for n in range(LAYERS)]
    for n in (2, 7):
        nodes[n] = f"""m{n} = MatMul(t{n}, w{n})  s{n} = Sin(m{n})  up{n} = Add(s{n}, far)
            a{n} = Abs(up{n})  t{n + 1} = Sub(a{n}, far)"""
    original = model(f"""(float[4,16] t0) => (float[4,16] t{LAYERS})
        <{weights}, float far = {{255}}> {{ {" ".join(nodes)} }}""")
    return scaled(original, **{f"w{n}": 0.25 for n in range(LAYERS)})


def wide(result):
    return {name for name, c in activations(result.model).items() if c.dtype.endswith("16")}


def test_a_set_is_found_of_which_no_member_helps_alone():
    original = chain()
    unseen = data(original, 8, 100)
    assert (
        sqnr(original, quantized(original, precision={"": "int8", "up2": "int16"}).model, unseen)
        < 10
    )
    result = quantized(original, max_16bit=0.2)
    assert wide(result) >= {"up2", "a2", "up7", "a7"}
    assert sqnr(original, result.model, unseen) > 22
    curve = result.report.wide.curve
    assert (curve[0].tensor_share, curve[0].sqnr_db < 10, curve[-1].sqnr_db > 22) == (0, True, True)


def test_a_goal_is_reached_with_few_tensors():
    result = quantized(chain(), min_sqnr=20)
    assert wide(result) == {"up2", "a2", "up7", "a7"}
    assert result.report.ok
    assert sqnr(chain(), result.model, data(chain())) >= 20


@pytest.mark.parametrize("target", ["rvc4", "hailo", "tidl"])
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_both_shares_stay_within_the_limit(target, share):
    result = quantized(network(), target, max_16bit=share)
    found, names = wide(result), stages(result.model)
    held = [name for name in names if any(c.dtype.endswith("16") for c in names[name])]
    layers = {("x", "r1"): 16 * 27 * 144, ("r1", "r2"): 16 * 9 * 144, ("r2", "c3"): 256 * 144}
    work = sum(macs for ends, macs in layers.items() if found.intersection(ends))
    assert work / sum(layers.values()) <= share + 0.002
    assert len(held) / len(names) == result.report.wide.tensor_share <= share
    assert bool(found) == (share > 0)


def test_the_rvc4s_products_have_one_width_and_conversions_around_them():
    result = quantized(network(), precision={"r2": "int16", "y": "int16"})
    found = stages(result.model)
    assert {name: [c.dtype for c in found[name]] for name in ("x", "r1", "r2", "c3", "y")} == {
        "x": ["uint8"],
        "r1": ["uint8", "uint16"],
        "r2": ["uint16"],
        "c3": ["uint16", "uint8"],
        "y": ["uint16"],
    }
    for name in ("r1", "c3"):
        assert found[name][0].range == pytest.approx(found[name][1].range)
    assert set(result.report.wide.neighbours) == {"r1", "c3", "flat"}
    assert (result.report.check.ok, result.report.check.warnings) == (True, [])
    assert sqnr(network(), result.model, data(network())) > 30


def test_a_goal_that_is_met_in_8_bits_widens_nothing():
    result = quantized(network(), "tidl", min_sqnr=5)
    assert (wide(result), result.report.ok, result.report.check.ok) == (set(), True, True)


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_goal_out_of_reach_is_said_to_be(effort):
    result = quantized(network(), min_sqnr=120, effort=effort)
    assert not result.report.ok
    assert wide(result)


def test_best_meets_the_goal_too():
    result = quantized(network(), "hailo", min_sqnr=48, effort="best")
    assert result.report.ok
    assert sqnr(network(), result.model, data(network())) >= 47.99


def test_a_tensor_that_the_user_holds_at_8_bits_stays_there():
    assert "a7" not in wide(quantized(chain(), max_16bit=0.5, precision={"a7": "int8"}))


@pytest.mark.parametrize("goal", [{"max_16bit": 50}, {"max_16bit": -0.1}, {"min_sqnr": np.nan}])
def test_a_senseless_goal_is_refused(goal):
    with pytest.raises(qopt.QoptError, match="cannot be"):
        quantized(network(), **goal)


def test_a_share_too_small_for_the_worst_tensor_is_said_to_be():
    original = model("""(float[1,8] x) => (float[1,16] y) <float far = {1000}>
        { boxes = Mul(x, far)  scores = Sigmoid(x)  y = Concat<axis=1>(boxes, scores) }""")
    (note,) = quantized(original, max_16bit=0.1).report.notes
    assert note == "'y' makes most of the noise, and alone needs a share of 25.0%"
